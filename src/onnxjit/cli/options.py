"""The arguments that several commands share."""

from typing import Annotated, Literal

from typer import Argument, Option

FOUND_A_PROBLEM = 3
"""The exit status of a command that did its work, and whose answer is no."""

_INPUTS = "Inputs"

ModelPath = Annotated[
    str, Argument(metavar="MODEL", help="An .onnx file, or hf://owner/repo/path.onnx.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Threads = Annotated[int | None, Option(min=1, help="How many threads.", show_default="all cores")]
Precision = Annotated[Literal["bf16"] | None, Option(help="Round the operands of products.")]
Level = Annotated[Literal["none", "basic", "all"], Option(help="How much to optimise.")]
InputFiles = Annotated[
    list[str] | None,
    Option(
        "--input",
        "-i",
        metavar="[NAME=]FILE",
        help="An .npy, .npz, .pb or .json file. Inputs that are not given are made up.",
        rich_help_panel=_INPUTS,
    ),
]
Values = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=JSON", help="An input's value.", rich_help_panel=_INPUTS),
]
Dims = Annotated[
    list[str] | None,
    Option(
        "--dim",
        metavar="NAME=SIZE",
        help="A named dimension of made-up inputs.",
        show_default="1",
        rich_help_panel=_INPUTS,
    ),
]
Shapes = Annotated[
    list[str] | None,
    Option(
        "--shape", metavar="NAME=N,N,...", help="A made-up input's shape.", rich_help_panel=_INPUTS
    ),
]
