"""`onnxjit.generate`, on a small model whose logits NumPy also gives."""

import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from decoders import CONTEXT, END, decoder, is_greedy, logits_of, save
from harness import normal, parse
from typer.testing import CliRunner

import onnxjit
from onnxjit import demo
from onnxjit.api import pipeline
from onnxjit.cli import app
from onnxjit.errors import InputError, ModelError, OptionError, RunError, UnsupportedError
from onnxjit.generation import decoder as stepping
from onnxjit.ir import dims
from onnxjit.kernels import program as k

PROMPT = list(b"Once upon a time")
LONG = np.random.default_rng(0).integers(0, END, 300).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("decoder"))


@pytest.fixture(scope="module")
def model(folder):
    return onnxjit.LanguageModel(folder)


def ids(model, prompt=PROMPT, **options):
    options = {"max_tokens": 12, "stop_tokens": ()} | options
    return [token.id for token in onnxjit.generate(model, prompt, **options)]


def interpreted(folder, **options):
    """Spares a compile, where the test is not about the compiler."""
    return onnxjit.LanguageModel(folder, optimize="none", **options)


@pytest.mark.parametrize(
    "style", ["spelled out", "standard", "genai", "merged", "pair", "no cache", "newest first"]
)
def test_each_kind_of_export_gives_the_greedy_tokens(style, tmp_path, monkeypatch):
    monkeypatch.setattr(stepping, "MOST_SPARE_ROOM", 2)
    model = onnxjit.LanguageModel(save(tmp_path, style))
    for prompt in ([7], PROMPT, LONG):
        assert is_greedy(prompt, ids(model, prompt, max_tokens=7))
    assert is_greedy(PROMPT, ids(interpreted(tmp_path), max_tokens=7))


def test_a_decoder_that_takes_one_token_gets_the_prompt_that_way():
    model = decoder("one token")
    for tokens in model.graph.input[:2]:
        tokens.type.tensor_type.shape.dim[1].dim_value = 1
    assert is_greedy(PROMPT, ids(model, optimize="basic"))


def test_inputs_with_other_names_are_found_and_caches_pair_by_order():
    model = decoder()
    names = {"input_ids": "x", "position_ids": "positions", "attention_mask": "mask"}
    names |= {x.name: f"cache{n}" for n, x in enumerate(model.graph.input[3:])}
    for value in model.graph.input:
        value.name = names[value.name]
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    assert is_greedy(PROMPT, ids(model, optimize="none"))


def test_caches_pair_by_name_in_any_order():
    model = decoder()
    model.graph.output.reverse()
    assert is_greedy(PROMPT, ids(model, optimize="none"))


def test_a_state_of_fixed_size_is_carried():
    table = normal(9, 9)
    model = parse(
        """g (int64[batch, length] input_ids, float[batch, 1, 9] past_sum)
            => (float[] logits, float[] present_sum) {
            rows = Gather(table, input_ids) new = ReduceSum(rows, one)
            present_sum = Add(past_sum, new) logits = Sin(present_sum)
        }""",
        table=table,
        one=[1],
    )
    tokens = ids(model, [1, 2, 3])
    assert tokens == np.sin(table[[1, 2, 3, *tokens]].cumsum(0))[2:-1].argmax(1).tolist()


def program_of(folder):
    with mock.patch.object(pipeline, "compile_program", wraps=pipeline.compile_program) as backend:
        onnxjit.LanguageModel(folder)
    return backend.call_args.args[0]


@pytest.mark.parametrize("style", ["spelled out", "standard", "genai"])
def test_a_step_writes_only_new_rows_and_one_row_of_logits(style, tmp_path):
    program = program_of(save(tmp_path, style))
    caches = {x for name, x in program.inputs.items() if name.startswith("past_key")}
    launches = [step for step in program.steps if isinstance(step, k.Launch)]
    assert [shape for _, shape in program.outputs] == [(END + 1,)]
    assert k.extent(launches[-1].kernel.row) == 1
    for cache in caches:
        (reader,) = (step.kernel for step in launches if cache in step.reads())
        (writer,) = (step.kernel for step in launches if cache in step.writes())
        loops = (writer.row, writer.column) if isinstance(writer, k.Gemm) else writer.loops
        assert isinstance(reader, k.Chain)
        assert [x.text.split(".")[0] for x in dims.symbols_in([k.trips(loops)])] == ["length"]


def test_a_second_load_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXJIT_CACHE", str(tmp_path / "cache"))
    folder = save(tmp_path / "model")
    first = ids(folder)
    monkeypatch.setattr(pipeline, "build", None)
    assert ids(folder) == first
    assert is_greedy(PROMPT, first)


def test_streams_on_one_model_keep_apart(model):
    prompts = [LONG[start : start + 20] for start in range(4)]
    streams = [model.generate(x, max_tokens=9, stop_tokens=()) for x in prompts]
    in_turn = [[token.id for token in column] for column in zip(*zip(*streams))]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda x: ids(model, x, max_tokens=9), prompts)) == in_turn
    assert all(map(is_greedy, prompts, in_turn))


def test_the_text_is_that_of_the_tokens(model):
    stream = model.generate("Once upon a time", max_tokens=60, stop_tokens=())
    pieces = list(map(str, stream))
    assert stream.prompt_ids == PROMPT
    assert "".join(pieces) == stream.text
    assert stream.text == bytes(x for x in stream.ids if x != END).decode(errors="replace")
    assert (len(pieces), stream.finish_reason) == (60, "length")


def test_a_stop_token_is_the_last_and_has_no_text(model):
    tokens = ids(model)
    stream = model.generate(PROMPT, stop_tokens=[tokens[4]])
    kept = tokens[: tokens.index(tokens[4])]
    assert stream.read() == bytes(kept).decode(errors="replace")
    assert (stream.ids, stream.finish_reason) == ([*kept, tokens[4]], "stop")


def test_text_ends_before_a_stop(model):
    whole = model.generate(PROMPT, max_tokens=80).read()
    stop = re.findall(r"[ -~]{2}", whole)[1]
    stream = model.generate(PROMPT, max_tokens=80, stop=[stop, "never"])
    assert (stream.read(), stream.finish_reason) == (whole.partition(stop)[0], "stop")


def test_the_stop_tokens_come_from_the_files(tmp_path):
    first = ids(decoder(), optimize="none")[0]
    model = interpreted(save(tmp_path, generation_config={"eos_token_id": [3, first]}))
    assert model.stop_tokens == {3, first, END}
    assert ids(model, stop_tokens=None) == [first]


def test_generation_ends_with_the_context(model):
    prompt = (LONG * 3)[: CONTEXT - 2]
    assert is_greedy(prompt, tokens := ids(model, prompt))
    assert len(tokens) == 3
    with pytest.raises(InputError, match="the prompt has 701 tokens, and the model takes 700"):
        model.generate([0] * 701)


def test_a_seed_repeats_a_sample(model):
    runs = [ids(model, temperature=2, seed=seed) for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]


def test_samples_stay_among_the_top_k(model):
    tokens = ids(model, top_k=3, seed=0, max_tokens=50)
    ranking = np.argsort(-logits_of(PROMPT + tokens)[len(PROMPT) - 1 : -1])
    assert {row.tolist().index(token) for row, token in zip(ranking, tokens)} == {0, 1, 2}


def test_sampling_follows_the_files_unless_an_option_says_otherwise(model, tmp_path):
    settings = {"temperature": 3.0, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.5}
    sampled = interpreted(save(tmp_path / "a", generation_config=settings | {"do_sample": True}))
    assert ids(sampled, seed=0) == ids(model, seed=0, **settings) != ids(model)
    assert ids(sampled, temperature=0, repetition_penalty=1) == ids(model)
    greedy = interpreted(save(tmp_path / "b", generation_config={"temperature": 3.0}))
    assert ids(greedy) == ids(model)


def test_files_may_turn_the_limits_off_as_other_engines_do(model, tmp_path):
    unlimited = interpreted(save(tmp_path, generation_config={"top_k": -1, "top_p": 0.0}))
    assert ids(unlimited) == ids(model)
    assert ids(unlimited, temperature=3, seed=0) == ids(model, temperature=3, seed=0)


def test_none_is_taken_wherever_it_is_the_default(model):
    assert ids(model, seed=None, stop=None, template_variables=None) == ids(model)


def test_messages_go_through_the_template(model):
    messages = [{"role": "system", "content": "{{ 1 }}"}, {"role": "user", "content": "é"}]
    expected = [*b"<system>{{ 1 }}", END, *"<user>é".encode(), END, *b"<assistant>"]
    assert model.generate(messages).prompt_ids == expected


@pytest.mark.parametrize(
    ("template", "outcome"),
    [
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "<é>"}'),
        ("{% for m in [1, 2] %}{{ m }}{% break %}{% endfor %}{{ thinks }}", "1False"),
        ("{% generation %}a{% endgeneration %}{{ strftime_now('%%') }}", "a%"),
        ("{{ raise_exception('no users') }}", InputError),
        ("{{ messages.append(1) }}", InputError),
        ("{{ messages.__class__.__name__ }}", InputError),
        ("{% if %}", ModelError),
    ],
)
def test_what_a_template_may_do(template, outcome, tmp_path):
    (save(tmp_path) / "chat_template.jinja").write_text(template)
    arguments = [{"role": "user", "content": "<é>"}], {"thinks": False}
    if isinstance(outcome, str):
        assert bytes(interpreted(tmp_path).encode(*arguments)).decode() == outcome
    else:
        with pytest.raises(outcome, match="chat template"):
            interpreted(tmp_path).encode(*arguments)


def test_the_tokenizer_may_be_above_the_model_or_elsewhere(tmp_path):
    folder, bare = save(tmp_path / "repository"), tmp_path / "bare.onnx"
    (folder / "onnx").mkdir()
    (folder / "model.onnx").rename(inner := folder / "onnx/model.onnx")
    bare.write_bytes(inner.read_bytes())
    for model in (interpreted(folder), interpreted(inner), interpreted(bare, tokenizer=folder)):
        assert (model.encode("Once"), model.context_length) == (PROMPT[:4], CONTEXT)
    with pytest.raises(ModelError, match=r"text needs a tokenizer\.json"):
        interpreted(bare).generate("Once")
    with pytest.raises(ModelError, match="there is no tokenizer at"):
        interpreted(bare, tokenizer=tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", "{", "is not JSON"),
        ("config.json", "[]", "is not a JSON object"),
        ("config.json", '{"max_position_embeddings": "8"}', "of the wrong type"),
        ("config.json", '{"eos_token_id": ["a"]}', "not token ids"),
        ("tokenizer.json", "{}", "is not a tokenizer"),
    ],
)
def test_a_damaged_file_is_reported(name, content, message, tmp_path):
    (save(tmp_path) / name).write_text(content)
    with pytest.raises(ModelError, match=message):
        interpreted(tmp_path)


IDS = "int64[b, n] input_ids"


@pytest.mark.parametrize(
    ("inputs", "output", "message"),
    [
        (IDS, "last_hidden_state", "it gives 'last_hidden_state', and no logits"),
        (f"{IDS}, float[b, m, 4] encoder_hidden_states", "logits", "needs more than one text"),
        (f"{IDS}, float[b, 3, 8, 8] pixels", "logits", "'pixels', which no output carries"),
        (f"{IDS}, float[b, 1, n, n] attention_mask", "logits", r"not \[batch, length\]"),
        ("int64[1, 128] input_ids", "logits", r"is \[1, 128\], not one text of any length"),
    ],
)
def test_a_model_that_is_no_decoder_is_refused(inputs, output, message):
    text = f"g ({inputs}) => (float[] {output}) {{ {output} = Gather(table, input_ids) }}"
    with pytest.raises(UnsupportedError, match=message):
        onnxjit.LanguageModel(parse(text, table=normal(9, 9)))


def test_other_kinds_of_model_are_refused(tmp_path):
    with pytest.raises(UnsupportedError, match=r"none of its inputs \['images'\] is token ids"):
        onnxjit.LanguageModel(demo.MODEL)
    with pytest.raises(ModelError, match=r"found no model\.onnx"):
        onnxjit.LanguageModel(tmp_path)
    with pytest.raises(UnsupportedError, match="calls it a BertForMaskedLM"):
        interpreted(save(tmp_path, "no cache", config={"architectures": ["BertForMaskedLM"]}))
    with pytest.raises(UnsupportedError, match="only its length may be unknown"):
        interpreted(decoder("genai"))
    text = f"g ({IDS}) => (float[] logits) {{ logits = Gather(table, input_ids) }}"
    onnx.save(parse(text, table=normal(END, 2)), save(tmp_path) / "model.onnx")
    with pytest.raises(UnsupportedError, match="it scores 2 things, and its tokenizer has 257"):
        ids(interpreted(tmp_path))


def test_a_cache_that_drops_tokens_is_refused():
    model = parse(
        f"""g ({IDS}, float[b, m, 9] past) => (float[] logits, float[] present) {{
            logits = Gather(table, input_ids) all = Concat<axis=1>(past, logits)
            present = Slice(all, start, end, one)
        }}""",
        table=normal(9, 9),
        start=[-4],
        end=[1000],
        one=[1],
    )
    with pytest.raises(UnsupportedError, match=r"after 5 tokens, 'present' has shape \[1, 4, 9\]"):
        ids(model, [1, 2], optimize="none")


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 0},
        {"max_tokens": 2.5},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_k": 0.5},
        {"top_p": 0},
        {"top_p": 1.1},
        {"repetition_penalty": 0},
        {"seed": -1},
        {"stop": ""},
        {"stop": [2]},
        {"stop_tokens": "<end>"},
        {"template_variables": {"a": 1}},
    ],
)
def test_a_bad_option_is_refused_at_once(model, options):
    with pytest.raises(OptionError, match=next(iter(options))):
        model.generate(PROMPT, **options)


@pytest.mark.parametrize("prompt", ["", [], [-1], [[1, 2]], ["a"], b"a", None, {"role": "user"}])
def test_a_bad_prompt_is_refused_at_once(model, prompt):
    with pytest.raises(InputError, match="the prompt"):
        model.generate(prompt)


@pytest.mark.parametrize(
    ("name", "fix"),
    [("max_new_tokens", "did you mean 'max_tokens'"), ("beams", "use one of .*'top_k'")],
)
def test_an_unknown_option_is_refused_before_any_loading(model, name, fix):
    for source in (model, "no such folder"):
        with pytest.raises(OptionError, match=f"no option '{name}'.\nTo fix: {fix}"):
            onnxjit.generate(source, PROMPT, **{name: 2})


def test_an_option_of_loading_is_refused_for_a_loaded_model(model):
    with pytest.raises(OptionError, match="threads is an option of loading"):
        onnxjit.generate(model, PROMPT, threads=1)


def test_a_stream_that_broke_off_does_not_pass_for_a_finished_one(model):
    stream = model.generate(PROMPT, max_tokens=5, stop_tokens=())
    next(stream), next(stream)
    interrupt = mock.patch.object(stepping.Step, "run", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        stream.read()
    for _ in range(2):
        with pytest.raises(RunError, match="broke off after 2 tokens"):
            stream.read()
    assert stream.finish_reason is None
    assert is_greedy(PROMPT, stream.ids + ids(model, stream.prompt_ids + stream.ids))


def test_a_token_that_the_model_lacks_is_an_error(model):
    with pytest.raises(RunError, match="index 999 is out of bounds"):
        ids(model, [1, 999])


def test_the_command_and_the_examples_in_the_docs(model, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXJIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "smollm2")

    def command(*arguments, **options):
        return CliRunner().invoke(app, ["generate", "smollm2", *arguments], **options)

    raw = command("-", "--raw", "-n", "30", input="Once upon a time")
    assert raw.stdout_bytes.decode() == model.generate(PROMPT, max_tokens=30).read() + "\n"
    assert re.fullmatch(r"\[16 tokens read in .* s; cut off at 30 tokens, at .*\]\n", raw.stderr)
    options = {"seed": 3, "temperature": 2, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.2}
    flags = (f"--{name.replace('_', '-')}={value}" for name, value in options.items())
    chat = json.loads(command("Hi", "--system", "Be brief", "-n", "9", "--json", *flags).stdout)
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    assert chat["ids"] == ids(model, messages, max_tokens=9, **options)
    failed = command("Hi", "--top-p", "2")
    assert (failed.exit_code, failed.stderr[:20]) == (1, "Error: top_p is 2.0.")

    page = (Path(__file__).parent.parent / "docs/generation.md").read_text(encoding="utf-8")
    examples = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    lines = re.findall(r"^onnxjit (generate smollm2 .*)", page, re.M)
    assert examples and lines
    exec("".join(examples), {})
    for line in lines:
        assert CliRunner().invoke(app, shlex.split(line, comments=True)).exit_code == 0
