"""Writes the operator reference: `python tools/operators_doc.py > docs/operators.md`."""

from collections import defaultdict
from itertools import groupby
from typing import Any

import onnx

from onnxjit.loader.upgrade import OLDEST_OPSET
from onnxjit.ops.registry import OPERATORS, find

INTRODUCTION = f"""\
# Operators

Every operator of ONNX {".".join(onnx.__version__.split(".")[:2])}, and the others that onnxjit \
knows.
`python tools/operators_doc.py` generates this page.

| Runs as | Meaning |
|---|---|
| compiled | Native code, inside the model's one native call |
| function body | Expanded from the body that the standard gives it, and then compiled |
| host step | Some of the work is a Python function, which the native code calls back |
| unsupported | `load` refuses the model, and lists all such operators at once |

"Since" is the first opset of the domain that has the operator. A model older than opset \
{OLDEST_OPSET} is upgraded
by `onnx.version_converter`. An attribute that an operator does not take is refused, and so are
complex tensors. [Custom operators](api.md#custom-operators) fill a gap.
"""

_ACTIVATIONS = "Refuses activation names that it does not know"
_BITS = "Refuses `bits` other than 1, 2, 4 and 8"
_CAST = "A host step to or from strings"
_PATTERNS = "Refuses RE2 patterns with script names, or with flags after the start"
_ROTARY = "Refuses `do_rotary` and `past_present_share_buffer`"
_SEED = "The host step only draws a key; the numbers come from compiled code"
_STATE = "Refuses a state whose rank or type keeps changing"

# What the registry cannot tell: values that a function refuses, and host steps that it may take.
NOTES = {
    "": {
        **dict.fromkeys(["Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike"], _SEED),
        **dict.fromkeys(["RandomUniform", "RandomUniformLike"], _SEED),
        **dict.fromkeys(["GRU", "LSTM", "RNN"], _ACTIVATIONS),
        **dict.fromkeys(["Cast", "CastLike"], _CAST),
        **dict.fromkeys(["Loop", "Scan"], _STATE),
        "DequantizePacked": "Refuses a `format` that it does not know, and lists those it does",
        "Dropout": "In training mode, a host step draws a key",
        "Equal": "A host step on strings, unless one side is a constant",
        "ImageDecoder": "Needs Pillow, from the `images` extra",
        "RegexFullMatch": _PATTERNS,
        "Unique": "A host step for strings, and for slices along an axis",
        "StringNormalizer": "Refuses Turkish and Azerbaijani locales",
    },
    "ai.onnx.ml": {},
    "com.microsoft": {
        **dict.fromkeys(["Attention", "QAttention"], _ROTARY),
        **dict.fromkeys(["DynamicQuantizeLSTM", "FusedConv"], _ACTIVATIONS),
        "GatherBlockQuantized": _BITS,
        "GroupQueryAttention": "Refuses a quantised cache, and `qk_output` with "
        "`sliding_window_cache`",
        "MatMulNBits": f"{_BITS}, and `weight_prepacked`",
        "MultiHeadAttention": "Refuses the inputs `past_sequence_length` and `cache_indirection`",
        "RotaryEmbedding": "Refuses a `scale` other than 1",
        "Tokenizer": _PATTERNS,
    },
}


def _runs_as(domain: str, name: str, opset: int, schema: Any) -> str:
    if operator := find(domain, name, opset):
        return "host step" if operator.host else "compiled"
    has_body = schema.has_function or schema.has_context_dependent_function
    return "function body" if has_body else "unsupported"


def _row(domain: str, name: str, schemas: dict[int, Any]) -> str:
    """`schemas` is by the opset that introduced each, and is empty outside the standard."""
    changes = {*schemas, *(operator.since for operator in OPERATORS.get((domain, name), []))}
    first = min(schemas or changes)
    oldest = max(first, 1 if domain else OLDEST_OPSET)
    ways, lacking = {}, set()
    for opset in sorted({max(change, oldest) for change in changes}):
        schema = schemas.get(max((since for since in schemas if since <= opset), default=0))
        ways[opset] = _runs_as(domain, name, opset, schema)
        if schema and (operator := find(domain, name, opset)):
            lacking |= set(schema.attributes) - operator.attributes
    (_, way), *later = (next(run) for _, run in groupby(ways.items(), lambda item: item[1]))
    runs_as = way + "".join(f"; {way} from opset {opset}" for opset, way in later)
    refused = ", ".join(f"`{attribute}`" for attribute in sorted(lacking))
    notes = filter(None, [NOTES.get(domain, {}).get(name), refused and f"Refuses {refused}"])
    return f"| {name} | {first} | {runs_as} | {'. '.join(notes)} |"


def page() -> str:
    known: defaultdict[tuple[str, str], dict[int, Any]] = defaultdict(dict)
    known.update({key: {} for key in OPERATORS})
    for schema in onnx.defs.get_all_schemas_with_history():
        known[schema.domain, schema.name][schema.since_version] = schema
    if stale := {(domain, name) for domain in NOTES for name in NOTES[domain]} - known.keys():
        raise SystemExit(f"NOTES names operators that do not exist: {sorted(stale)}")
    lines = [INTRODUCTION]
    for domain, keys in groupby(sorted(known), lambda key: key[0]):
        lines += [f"## {domain or 'ai.onnx (the default domain)'}", ""]
        lines += ["| Operator | Since | Runs as | Notes |", "|---|---|---|---|"]
        lines += [*(_row(*key, known[key]) for key in keys), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
