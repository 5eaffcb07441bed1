"""A diagram as DOT, and as the pictures that Graphviz makes from that."""

from collections.abc import Iterator
from html import escape
from pathlib import Path

from onnxjit.cli.diagrams import Box, Diagram
from onnxjit.cli.terminal import printable
from onnxjit.errors import OptionError, RunError

_FORMATS = ("dot", "svg", "png", "pdf")
_LONGEST_LINE = 44
_COLOURS = {
    "input": "#d5ecd4",
    "output": "#d5ecd4",
    "step": "#f1f1f1",
    "product": "#cfe2f7",
    "control": "#fcebc2",
    "host": "#f7d4d0",
}


def _text(text: str) -> str:
    """For an HTML label, where Graphviz still expands backslashes. Names differ at their ends."""
    if len(text := printable(text)) > _LONGEST_LINE:
        text = f"{text[:14]}…{text[15 - _LONGEST_LINE :]}"
    markup = escape(text.replace("\\", "\\\\")).replace("]", "&#93;")
    return markup.encode("ascii", "xmlcharrefreplace").decode() or " "


def _statement(position: int, box: Box) -> str:
    details = "".join(f'<br/><font point-size="9">{_text(line)}</font>' for line in box.details)
    style = "filled" if box.role in ("input", "output") else "filled,rounded"
    label = f"<<b>{_text(box.title)}</b>{details}>"
    return f'n{position} [label={label} style="{style}" fillcolor="{_COLOURS[box.role]}"]'


def to_dot(diagram: Diagram) -> str:
    def contents(group: int | None) -> Iterator[str]:
        yield from (_statement(i, x) for i, x in enumerate(diagram.boxes) if x.group == group)
        for position, inner in enumerate(diagram.groups):
            if inner.parent == group:
                yield f"subgraph cluster_{position} {{ label=<{_text(inner.title)}>"
                yield from contents(position)
                yield "}"

    lines = [
        'graph [fontname=Helvetica fontsize=10 labeljust=l color="#b0a070" ranksep=0.3]',
        'node [shape=box fontname=Helvetica fontsize=11 height=0.3 color="#888888"]',
        'edge [arrowsize=0.6 color="#555555"]',
        *contents(None),
        *(f"n{source} -> n{target}" for source, target in diagram.arrows),
    ]
    return "digraph model {\n" + "".join(f"  {line}\n" for line in lines) + "}"


def format_of(path: Path) -> str:
    if (suffix := path.suffix.lower().removeprefix(".")) not in _FORMATS:
        problem = f"the output file {str(path)!r} is of no known kind."
        raise OptionError(problem, f"end its name in .{', .'.join(_FORMATS)}.")
    return suffix


def save(diagram: Diagram, path: Path) -> None:
    source, kind = f"{to_dot(diagram)}\n".encode(), format_of(path)
    path.write_bytes(source if kind == "dot" else _rendered(source, kind))


def _rendered(source: bytes, kind: str) -> bytes:
    import graphviz

    try:
        return bytes(graphviz.pipe("dot", kind, source, quiet=True))
    except graphviz.ExecutableNotFound as error:
        fix = "install Graphviz with your system's package manager, or save a .dot file."
        raise OptionError("Graphviz's dot program is not on the PATH.", fix) from error
    except graphviz.CalledProcessError as error:
        problem = f"Graphviz failed: {error.stderr.decode(errors='replace').strip()}"
        raise RunError(problem, "save a .dot file.") from error
