"""One small language model, in each of the forms that exporters give, and in NumPy."""

import json

import numpy as np
import onnx
from harness import normal, parse

HEADS, SHARED, WIDTH, LAYERS, CONTEXT = 6, 2, 16, 2, 700
HIDDEN = HEADS * WIDTH
END = 256
"""The tokens before it are bytes."""

WEIGHTS = {
    "embedding": normal(END + 1, HIDDEN),
    "places": normal(CONTEXT, HIDDEN),
    "head": normal(HIDDEN, END + 1) / 8,
} | {
    f"w{name}{layer}": normal(HIDDEN, WIDTH * heads, seed=10 * layer + seed) / 8
    for layer in range(LAYERS)
    for seed, (name, heads) in enumerate({"q": HEADS, "k": SHARED, "v": SHARED, "o": HEADS}.items())
}

TEMPLATE = (
    "{% for m in messages %}\n<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def logits_of(tokens):
    """At every position, from the whole sequence at once."""
    count, w = len(tokens), {name: x.astype(float) for name, x in WEIGHTS.items()}
    x = w["embedding"][tokens] + w["places"][:count]
    for layer in range(LAYERS):
        q, k, v = ((x @ w[f"w{n}{layer}"]).reshape(count, -1, WIDTH).swapaxes(0, 1) for n in "qkv")
        k, v = (y.repeat(HEADS // SHARED, 0) for y in (k, v))
        scores = np.where(np.tri(count), q @ k.swapaxes(1, 2) / WIDTH**0.5, -np.inf)
        odds = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = odds / odds.sum(-1, keepdims=True) @ v
        x = x + mixed.swapaxes(0, 1).reshape(count, -1) @ w[f"wo{layer}"]
    return x @ w["head"]


def is_greedy(prompt, tokens):
    best = logits_of([*prompt, *tokens][:-1])[len(prompt) - 1 :].argmax(-1)
    return best.tolist() == tokens != []


def _by_head(n):
    return f"""
        q4{n} = Reshape(q{n}, split) qh{n} = Transpose<perm=[0, 2, 1, 3]>(q4{n})
        k4{n} = Reshape(k{n}, split) kh{n} = Transpose<perm=[0, 2, 1, 3]>(k4{n})
        v4{n} = Reshape(v{n}, split) vh{n} = Transpose<perm=[0, 2, 1, 3]>(v4{n})
    """


def _attention(style, n, past, present):
    """From q, k and v to `mixed`. Without a `past`, the keys are just the new ones."""
    if style == "genai":
        return f"""mixed{n}, {present}key, {present}value = com.microsoft.GroupQueryAttention
            <num_heads={HEADS}, kv_num_heads={SHARED}>
            (q{n}, k{n}, v{n}, {past}key, {past}value, last, total32)"""
    if style == "standard":
        return f"""mixed{n}, {present}key, {present}value = Attention
            <q_num_heads={HEADS}, kv_num_heads={SHARED}, is_causal=1>
            (q{n}, k{n}, v{n}, , {past}key, {past}value)"""
    text = _by_head(n)
    for x, kind in (("k", "key"), ("v", "value")):
        if not past:
            text += f"{present}{kind} = Identity({x}h{n})\n"
        elif style == "newest first":
            text += f"{present}{kind} = Concat<axis=2>({x}h{n}, {past}{kind})\n"
        else:
            text += f"{present}{kind} = Concat<axis=2>({past}{kind}, {x}h{n})\n"
        text += f"""{x}5{n} = Unsqueeze({present}{kind}, two) {x}e{n} = Expand({x}5{n}, copies)
            {x}r{n} = Reshape({x}e{n}, repeated)\n"""
    mask = "Identity(scaled{n})" if style == "one token" else "Where(seen, scaled{n}, never)"
    return f"""{text} kt{n} = Transpose<perm=[0, 1, 3, 2]>(kr{n})
        scores{n} = MatMul(qh{n}, kt{n}) scaled{n} = Mul(scores{n}, scale)
        masked{n} = {mask.format(n=n)} odds{n} = Softmax(masked{n}) out{n} = MatMul(odds{n}, vr{n})
        back{n} = Transpose<perm=[0, 2, 1, 3]>(out{n}) mixed{n} = Reshape(back{n}, joined)"""


def _body(style, *, has_past, tag=""):
    text = """
        words = Gather(embedding, input_ids) where = Gather(places, position_ids)
        x0 = Add(words, where)
        counts = ReduceSum(attention_mask, one) fewer = Sub(counts, one) last = Cast<to=6>(fewer)
        sizes = Shape(attention_mask) total = Gather(sizes, unit) total32 = Cast<to=6>(total)
        keys = Range(zero, total, unit) own = Unsqueeze(position_ids, around)
    """
    if style == "newest first":
        text += """new = Shape<start=1>(input_ids) behind = Sub(total, new)
            moved = Add(keys, behind) order = Mod(moved, total) seen = LessOrEqual(order, own)"""
    else:
        text += "seen = LessOrEqual(keys, own)"
    for n in range(LAYERS):
        past = f"past_key_values_{n}_" if has_past else None
        text += f"""
            q{n} = MatMul(x{n}, wq{n}) k{n} = MatMul(x{n}, wk{n}) v{n} = MatMul(x{n}, wv{n})
            {_attention(style, n, past, f"{tag}present_{n}_")}
            o{n} = MatMul(mixed{n}, wo{n}) x{n + 1} = Add(x{n}, o{n})
        """
    return f"{text} {tag}logits = MatMul(x{LAYERS}, head)"


def decoder(style="spelled out"):
    """As well as `_attention`'s styles, there are "merged", "prompt only" and "no cache"."""
    slots = [f"{n}_{kind}" for n in range(LAYERS) for kind in ("key", "value")]
    width = "kv_cache_dim" if style == "genai" else WIDTH
    inputs = ["int64[batch, length] input_ids", "int64[batch, length] position_ids"]
    inputs += ["int64[batch, total] attention_mask"]
    outputs = ["logits", *(f"present_{slot}" for slot in slots if style != "no cache")]
    has_past = style not in ("prompt only", "no cache")
    if has_past:
        inputs += [f"float[batch, {SHARED}, past, {width}] past_key_values_{x}" for x in slots]
    body = _body(style, has_past=has_past)
    if style == "merged":
        inputs.append("bool[1] use_cache_branch")
        later, first = (
            f"{tag} () => ({', '.join(tag + x for x in outputs)}) "
            f"{{ {_body(its, has_past=its == 'one token', tag=tag)} }}"
            for tag, its in (("later", "one token"), ("first", "prompt only"))
        )
        body = f"""{", ".join(outputs)} = If(use_cache_branch)
            <then_branch={later}, else_branch={first}>"""
    declared = ", ".join(f"float[] {name}" for name in outputs)
    return parse(
        f"g ({', '.join(inputs)}) => ({declared}) {{ {body} }}",
        opset=23,
        **WEIGHTS,
        zero=0,
        unit=1,
        one=[1],
        two=[2],
        around=[1, 3],
        split=[0, 0, -1, WIDTH],
        joined=[0, 0, HIDDEN],
        copies=[1, 1, HEADS // SHARED, 1, 1],
        repeated=[0, HEADS, -1, WIDTH],
        scale=np.float32(WIDTH**-0.5),
        never=np.float32(-np.inf),
    )


def byte_tokenizer():
    """Token n is byte n, in GPT-2's alphabet for bytes."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    vocabulary = {chr(n if n in plain else next(others)): n for n in range(256)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return {
        "version": "1.0",
        "added_tokens": [{"id": END, "content": "<end>", "special": True, **flags}],
        "pre_tokenizer": level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        "decoder": level,
    }


def save(folder, style="spelled out", **settings):
    """A model's folder. Each keyword names a JSON file, and gives what is in it."""
    folder.mkdir(exist_ok=True, parents=True)
    if style == "pair":
        onnx.save(decoder("prompt only"), folder / "decoder_model.onnx")
        onnx.save(decoder("one token"), folder / "decoder_with_past_model.onnx")
    else:
        name = {"merged": "decoder_model_merged", "genai": "phi"}.get(style, "model")
        onnx.save(decoder(style), folder / f"{name}.onnx")
    files = {
        "tokenizer": byte_tokenizer(),
        "config": {"max_position_embeddings": CONTEXT, "eos_token_id": END},
        "tokenizer_config": {"chat_template": TEMPLATE, "eos_token": {"content": "<end>"}},
    }
    if style == "genai":
        inner = {"filename": "phi.onnx", "head_size": WIDTH}
        files["genai_config"] = {"model": {"decoder": inner, "context_length": CONTEXT}}
    for name, content in (files | settings).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder
