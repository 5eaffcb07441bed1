"""What the commands print. Results go to standard output, and all else to standard error."""

import json
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from importlib.util import find_spec
from typing import Any

import typer

from onnxjit.errors import OnnxJitError, OptionError


def printable(text: object) -> str:
    """One line, with control characters spelt out, since names in a model may hold anything."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def say(text: object, *, aside: bool = False) -> None:
    typer.echo("\n".join(map(printable, str(text).split("\n"))), err=aside)


def show_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[int] = ()
) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_header=any(headings), show_edge=False, pad_edge=False)
    for position, heading in enumerate(headings):
        if position in numeric:
            table.add_column(heading, justify="right", no_wrap=True)
        else:
            table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    if table.row_count:
        Console().print(table, "")


def to_json(value: object) -> str:
    """JSON has no numbers that are not finite, so those become "nan", "inf" and "-inf"."""

    def plain(x: Any) -> object:
        if hasattr(x, "tolist"):
            x = x.tolist()
        if isinstance(x, dict):
            return {key: plain(item) for key, item in x.items()}
        if isinstance(x, list | tuple):
            return [plain(item) for item in x]
        return str(x) if isinstance(x, float) and not math.isfinite(x) else x

    return json.dumps(plain(value), default=str)


@contextmanager
def progress(activity: str) -> Iterator[Callable[[str], None]]:
    """Shows the activity and the time so far on a terminal. Gives a way to change the activity."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    with Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_terminal,
    ) as display:
        task = display.add_task(activity)
        yield lambda text: display.update(task, description=printable(text))


def require_extra(package: str, extra: str) -> None:
    if find_spec(package) is None:
        raise OptionError(f"{package} is not installed.", f"pip install 'onnxjit[{extra}]'")


def without_tracebacks(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def guarded(*args: Any, **kwargs: Any) -> None:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda text, *_, **__: say(f"Warning: {text}", aside=True)
                return command(*args, **kwargs)
        except OnnxJitError as error:
            failure = error
        except BrokenPipeError:
            raise
        except OSError as error:
            failure = OnnxJitError(f"{error}.", "check the path, and its permissions.")
        except MemoryError as error:
            failure = OnnxJitError(f"memory ran out ({error}).", "use smaller inputs.")
        say(f"Error: {failure}", aside=True)
        raise typer.Exit(1)

    return guarded
