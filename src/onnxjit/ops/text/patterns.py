"""Regular expressions in RE2's syntax, which ONNX prescribes, compiled by Python's `re`."""

import re
import sys
import unicodedata
from functools import cache
from itertools import groupby

from onnxjit.errors import UnsupportedError

Ranges = list[tuple[int, int]]

_NAMED = {
    "alnum": "09AZaz",
    "alpha": "AZaz",
    "ascii": "\x00\x7f",
    "blank": "\t\t  ",
    "cntrl": "\x00\x1f\x7f\x7f",
    "digit": "09",
    "graph": "!~",
    "lower": "az",
    "print": " ~",
    "punct": "!/:@[`{~",
    "space": "\t\r  ",
    "upper": "AZ",
    "word": "09AZ__az",
    "xdigit": "09AFaf",
    "d": "09",
    "s": "\t\n\f\r  ",
    "w": "09AZ__az",
}
"""The first and last character of each range in a class. Unlike Python's, they are all ASCII."""

_TOKEN = re.compile(
    r"\\Q.*?(?:\\E|\Z)|\\[pPx]\{[^}]*\}|\\[pP].|\\.|\[:\^?[a-z]+:\]|\(\?<(?![=!])|.", re.DOTALL
)
_OUTSIDE_BRACKETS = {r"\b": r"(?a:\b)", r"\B": r"(?a:\B)", r"\z": r"\Z", "(?<": "(?P<"}


def compile_re2(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(_translate(pattern))
    except (re.error, KeyError, ValueError) as error:
        problem = f"it cannot read the pattern {pattern!r} ({error})."
        fix = "use RE2's syntax, with flags at the start, and ranges in place of script names."
        raise UnsupportedError(problem, fix) from None


def _translate(pattern: str) -> str:
    parts: list[str] = []
    opened: int | None = None
    multiline = re.search(r"\(\?[a-zA-Z]*m", pattern)
    for token in _TOKEN.findall(pattern):
        if (ranges := _class(token)) is not None:
            listed = "".join(f"\\U{first:08x}-\\U{last:08x}" for first, last in ranges)
            token = f"[{listed}]" if opened is None else listed
        elif token.startswith(r"\x{"):
            token = re.escape(chr(int(token[3:-1], 16)))
        elif token.startswith(r"\Q"):
            token = re.escape(token[2:].removesuffix(r"\E"))
        elif opened is None:
            opened = len(parts) if token == "[" else None
            # Python's $ also matches before a last newline.
            token = r"\Z" if token == "$" and not multiline else _OUTSIDE_BRACKETS.get(token, token)
        elif token == "]" and parts[opened + 1 :] not in ([], ["^"]):
            opened = None
        elif token in ("[", "]", "&", "|", "~"):
            token = "\\" + token
        parts.append(token)
    return "".join(parts)


def _class(token: str) -> Ranges | None:
    """The characters that a token such as \\w, \\p{Lu} or [:alpha:] stands for."""
    if token[:2] in (r"\p", r"\P"):
        name = token[2:].strip("{}")
        ranges, negated = _category(name.lstrip("^")), (token[1] == "P") != name.startswith("^")
    elif token.startswith("[:") or token.lower() in (r"\d", r"\s", r"\w"):
        ends = [ord(end) for end in _NAMED[token.strip("[:^]\\").lower()]]
        ranges, negated = list(zip(ends[::2], ends[1::2])), "^" in token or token.isupper()
    else:
        return None
    if not negated:
        return ranges
    gaps = zip([-1, *(last for _, last in ranges)], [*(r[0] for r in ranges), sys.maxunicode + 1])
    return [(before + 1, after - 1) for before, after in gaps if before + 1 < after]


@cache
def _category(name: str) -> Ranges:
    def belongs(code: int) -> bool:
        return name == "Any" or unicodedata.category(chr(code)).startswith(name)

    runs = (list(run) for inside, run in groupby(range(sys.maxunicode + 1), belongs) if inside)
    if ranges := [(run[0], run[-1]) for run in runs]:
        return ranges
    raise ValueError(f"{name!r} is not a Unicode category")
