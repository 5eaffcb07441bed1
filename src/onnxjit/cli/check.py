"""`onnxjit check`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any, Literal

from typer import Exit, Option

import onnxjit
from onnxjit.cli import options as o
from onnxjit.cli.terminal import progress, say, show_table, to_json


def check(
    model: o.ModelPath,
    files: o.InputFiles = None,
    values: o.Values = None,
    dims: o.Dims = None,
    shapes: o.Shapes = None,
    vs: Annotated[
        Literal["evaluator", "onnxruntime"], Option(help="What to compare with.")
    ] = "evaluator",
    rtol: Annotated[float, Option(min=0, help="The relative tolerance for floats.")] = 1e-3,
    atol: Annotated[float, Option(min=0, help="The absolute tolerance for floats.")] = 1e-4,
    threads: o.Threads = None,
    precision: o.Precision = None,
    optimize: o.Level = "all",
    as_json: o.AsJson = False,
) -> None:
    """Compare the outputs with a reference, and name the first node that differs."""
    from onnxjit.cli import processes
    from onnxjit.cli.differences import Comparison, compare, first_to_differ
    from onnxjit.cli.inputs import gather_inputs
    from onnxjit.loader.interpret import live_nodes
    from onnxjit.loader.model import NodeSpec
    from onnxjit.loader.read import read_model

    inputs = gather_inputs(model, files, values, dims, shapes)
    with ExitStack() as stack:
        update = stack.enter_context(progress("Compiling"))
        reference: Callable[[Sequence[str]], dict[str, Any]]
        if vs == "evaluator":
            reference = partial(onnxjit.load(model, optimize="none").run, inputs.feeds)
        else:
            call = stack.enter_context(processes.process_for(vs))
            reference = partial(
                call, processes.peer_values, processes.local_path(model), inputs.feeds
            )
        session = onnxjit.load(model, threads=threads, precision=precision, optimize=optimize)

        def compared(names: Sequence[str]) -> dict[str, Comparison]:
            actual, expected = session.run(inputs.feeds, names), reference(names)
            return {name: compare(actual[name], expected[name], rtol, atol) for name in names}

        def differs(node: NodeSpec) -> bool:
            update(f"Looking for the first difference: {node}")
            return any(x.difference for x in compared([*filter(None, node.outputs)]).values())

        update("Comparing the outputs")
        outputs = compared([info.name for info in session.outputs])
        wrong = [name for name, comparison in outputs.items() if comparison.difference]
        graph = read_model(model).graph if wrong else None
        paths = [live_nodes(graph, [name]) for name in wrong] if graph else []
        culprit = first_to_differ(min(paths, key=len), differs) if paths and all(paths) else None
    if as_json:
        node = culprit and {
            "name": culprit.name,
            "operator": culprit.op_type,
            "outputs": culprit.outputs,
        }
        facts = {
            "agrees": not wrong,
            "reference": vs,
            "made_up": inputs.made_up,
            "outputs": {name: asdict(comparison) for name, comparison in outputs.items()},
            "first_node": node,
        }
        say(to_json(facts))
    else:
        show_table(
            ("Output", "Largest error", f"Against {vs}"),
            ((n, f"{x.largest_error:.3g}", x.difference or "agrees") for n, x in outputs.items()),
            numeric=[1],
        )
        if culprit:
            say(f"{culprit} is the first that differs.")
        elif not wrong:
            say(f"Every output agrees, with rtol={rtol:g} and atol={atol:g}.")
    if wrong:
        raise Exit(o.FOUND_A_PROBLEM)
