"""The `onnxjit` command, and what importing the package costs."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from harness import check, normal, oracle, parse
from typer.testing import CliRunner

import onnxjit
from onnxjit import demo
from onnxjit.cli import app
from onnxjit.cli.differences import compare


@pytest.fixture
def samples():
    with np.load(demo.SAMPLES) as stored:
        return {"images": stored["images"].astype(np.float32)}, stored["labels"]


def test_the_demo_model_agrees_with_onnxruntime(samples):
    check(onnx.load(demo.MODEL), samples[0])


def test_the_demo_prints_its_answers_and_its_time(samples):
    feeds, labels = samples
    answers = oracle(onnx.load(demo.MODEL), feeds)[0].argmax(axis=1)
    result = CliRunner().invoke(app, ["demo"])
    assert result.exit_code == 0
    assert re.findall(r"(\d) \(\d+%\)", result.output) == [str(n) for n in answers[:6]]
    assert f"{(answers == labels).sum()} of {len(labels)} held-out" in result.output
    assert (answers == labels).mean() > 0.95
    assert re.search(r"One image takes [\d.]+ microseconds", result.output)


def test_an_error_is_a_message_and_a_failing_status():
    result = CliRunner().invoke(app, ["demo"], env={"ONNXJIT_ISA": "z80"})
    assert result.exit_code == 1
    assert re.fullmatch(r"Error: ONNXJIT_ISA is 'z80'.\nTo fix: .*\n", result.stderr)


def test_the_version_is_printed():
    assert CliRunner().invoke(app, ["--version"]).output == f"onnxjit {onnxjit.__version__}\n"


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from onnxjit.cli import app; app(['--help'], standalone_mode=False);"
        "print({'llvmlite', 'numpy', 'onnx', 'psutil'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "demo" in output
    assert output.endswith("set()\n")


def test_every_public_name_resolves_and_no_other():
    assert all(getattr(onnxjit, name) for name in onnxjit.__all__)
    assert set(onnxjit.__all__) <= set(dir(onnxjit))
    assert not hasattr(onnxjit, "lod")


X, W = normal(2, 4), normal(4, 32)
Y = np.maximum(X @ W, 0)
DENSE = "g (float[n, 4] x) => (float[n, 32] y) { h = MatMul(x, w)  y = Relu(h) }"
ODD = '[red]\x1b[2J\\N "<b>&amp;]]>\n[/x]'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(DENSE, w=W), "dense.onnx")
    onnx.save(
        parse("g (float[n, ?] a, int64[n, 1] b) => (float[n, ?] c) { c = Pow(a, b) }"), "two.onnx"
    )
    np.save("x.npy", X)


def cli(line, status=0, **env):
    result = CliRunner().invoke(app, line.split(), env=env, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def answer(line, status=0, **env):
    return json.loads(cli(f"{line} --json", status, **env).stdout, parse_constant=pytest.fail)


def script(*arguments):
    code = "from onnxjit.cli import app; app()"
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


def test_info_describes_the_model():
    facts = answer("info dense.onnx")
    assert facts["inputs"] == [{"name": "x", "type": "tensor(float)", "shape": ["n", 4]}]
    assert facts["operators"] == {"MatMul": 1, "Relu": 1}
    assert (facts["opsets"]["ai.onnx"], facts["weight_bytes"]) == (18, W.nbytes)
    assert facts["file_bytes"] == Path("dense.onnx").stat().st_size
    assert "float32[n, 32]" in cli("info dense.onnx").stdout


def test_info_shows_what_runs_where():
    text = "g (float[] x) => (y) { [negate] h = Neg(x) [draw] y = Bernoulli(h) }"
    onnx.save(parse(text), "m.onnx")
    placed = answer("info m.onnx --placement -i x.npy")["placement"]
    assert placed["compiled"] == ["Node 'negate' (Neg)"]
    assert placed["host"] == ["Node 'draw' (Bernoulli)"]
    assert "2 nodes in 1 kernel" in cli("info dense.onnx --placement").stdout
    assert "give inputs" in cli("info m.onnx --placement", 1).stderr
    assert "add --placement" in cli("info m.onnx -i x.npy", 1).stderr


def test_info_lists_what_is_unsupported():
    text = "g (float[1] x) => (float[1] y) { y = acme.Frob(x) }"
    onnx.save(parse(text, domains={"acme": 2}), "m.onnx")
    assert answer("info m.onnx", 3)["unsupported"] == {"acme.Frob (opset 2)": 1}


@pytest.mark.parametrize(
    "given",
    ["x.npy", "x=x.npy", "x.npz", "x.pb", "x=other.pb", "x.json", "bare.json", "notepad.JSON"],
)
def test_run_reads_each_kind_of_file(given):
    np.savez_compressed("x.npz", x=X)
    onnx.save_tensor(onnx.numpy_helper.from_array(X, "x"), "x.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(X, "other"), "other.pb")
    Path("x.json").write_text(json.dumps({"x": X.tolist()}))
    Path("bare.json").write_text(json.dumps(X.tolist()))
    Path("notepad.JSON").write_text(json.dumps(X.tolist(), indent=1), "utf-8-sig", newline="\r\n")
    facts = answer(f"run dense.onnx -i {given} -o y.npy --optimize none")
    np.testing.assert_allclose(np.load("y.npy"), Y, 1e-5, 1e-6)
    assert facts["made_up"] == []
    assert facts["outputs"]["y"]["mean"] == pytest.approx(Y.mean())


def test_run_saves_inner_values_by_name():
    cli("run dense.onnx -i x.npy --only h --only y -o out.npz")
    cli("run dense.onnx -i x.npy -o out.json")
    with np.load("out.npz") as saved:
        np.testing.assert_allclose([saved["h"], saved["y"]], [X @ W, Y], 1e-5, 1e-6)
    np.testing.assert_allclose(json.loads(Path("out.json").read_text())["y"], Y, 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("options", "shape", "made_up"),
    [
        ("", [1, 1], ["a", "b"]),
        ("--dim n=3", [3, 1], ["a", "b"]),
        ("--shape a=5,2", [5, 2], ["a", "b"]),
        ("-i a=x.npy", [2, 4], ["b"]),
        ("--set b=[[1],[2],[3]]", [3, 1], ["a"]),
    ],
)
def test_run_makes_up_the_other_inputs(options, shape, made_up):
    facts = answer(f"run two.onnx {options}")
    assert (facts["outputs"]["c"]["shape"], facts["made_up"]) == (shape, made_up)


def test_json_output_spells_out_what_is_not_finite():
    facts = answer('run two.onnx --set a=[[NaN,"-inf"]] --set b=[[1.0]]')
    assert facts["outputs"]["c"]["first"] == ["nan", "-inf"]


def test_run_takes_maps_and_gives_strings_and_sequences():
    text = """g (map(int64, float) m, string[n] s) => (float[1, 2] v, string[n] t, seq(string) q) {
        v = ai.onnx.ml.DictVectorizer<int64_vocabulary=[7, 5]>(m)
        t = Identity(s)
        q = SequenceConstruct(s, s)
    }"""
    onnx.save(parse(text), "m.onnx")
    line = 'run m.onnx --set m={"5":1.5} --set s=["é"]'
    assert "é" in cli(f"{line} -o out.json").stdout
    expected = {"v": [[0, 1.5]], "t": ["é"], "q": [["é"], ["é"]]}
    assert json.loads(Path("out.json").read_text()) == expected
    assert "'q' is not a tensor" in cli(f"{line} -o out.npz", 1).stderr
    cli(f"{line} --only t -o t.npy")
    assert np.load("t.npy").tolist() == ["é"]


class MakesAFile:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize("name", ["p.npy", "p.npz"])
def test_run_never_unpickles(name):
    np.save("p.npy", np.array([MakesAFile()]))
    np.savez("p.npz", x=np.array([MakesAFile()]))
    assert "not of objects" in cli(f"run dense.onnx -i {name}", 1).stderr
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("info absent.onnx", "cannot read"),
        ("info x.npy", "not an ONNX model"),
        ("run dense.onnx -i absent.npy", "absent.npy"),
        ("run dense.onnx -i x.csv", "no known kind"),
        *((f"run dense.onnx -i bad.{kind}", "cannot read") for kind in ("npy", "npz", "pb")),
        ("run dense.onnx -i bad.json", "line 1 column 8"),
        ("run dense.onnx -i twice.json", "'x' is there twice"),
        ("run dense.onnx -i xx=x.npy", "did you mean 'x'"),
        ("run dense.onnx -i x.npy -i x.npy", "given twice"),
        ("run dense.onnx --set x=[[1,2]]", "must be 4, not 2"),
        ("run dense.onnx --set x=null", "missing"),
        ("run dense.onnx --set x=[[1,2,true,4]]", "has true at [0, 2]"),
        ("run dense.onnx --set x=[[1,null,3,4]]", "has null at [0, 1]"),
        ('run dense.onnx --set x=[["1",2,3,4]]', 'has "1" at [0, 0]'),
        ("run two.onnx --set b=[[1.5]]", "type int64"),
        ("run dense.onnx --set x", "not NAME=JSON"),
        ("run dense.onnx --dim n=-1", "--dim is 'n=-1'"),
        ("run dense.onnx --dim batch=2", "names 'batch'"),
        ("run dense.onnx --dim n=99999999999999999999", "cannot have the shape"),
        ("run dense.onnx -i x.npy --dim n=3", "leave --dim out"),
        ("run dense.onnx -o y.txt", "no known kind"),
        ("run dense.onnx -o absent/y.npz", "absent"),
        ("run dense.onnx --only h --only y -o y.npy", "there are 2 outputs"),
        ("run two.onnx -i x.npy", "NAME=x.npy"),
        ("graph dense.onnx -o g.gif", "no known kind"),
        ("graph dense.onnx --dim n=2", "add --fused"),
    ],
)
def test_a_mistake_gets_a_message(line, problem):
    for kind in ("npy", "npz", "pb", "json"):
        Path(f"bad.{kind}").write_text("[[1, 2,")
    Path("twice.json").write_text('{"x": 1, "x": 2}')
    result = cli(line, 1)
    assert problem in result.stderr
    assert "\nTo fix: " in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize(
    ("line", "package", "extra"),
    [
        ("bench dense.onnx --vs onnxruntime", "onnxruntime", "compare"),
        ("check dense.onnx --vs onnxruntime", "onnxruntime", "compare"),
        ("graph dense.onnx -o g.svg", "graphviz", "graph"),
    ],
)
def test_a_missing_extra_is_named(line, package, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    assert f"pip install 'onnxjit[{extra}]'" in cli(line, 1).stderr


def test_bench_measures_both_engines_outside_this_process():
    code = (
        "import sys; from onnxjit.cli import app; app(sys.argv[1:], standalone_mode=False);"
        "assert 'onnxruntime' not in sys.modules"
    )
    line = "bench dense.onnx --vs onnxruntime --seconds 0 --threads 1 --json"
    facts = json.loads(subprocess.check_output([sys.executable, "-c", code, *line.split()]))
    ours, theirs = facts["engines"]["onnxjit"], facts["engines"]["onnxruntime"]
    assert facts["speedup"] == theirs["p50_ms"] / ours["p50_ms"]
    for engine in (ours, theirs):
        assert 0 < engine["p50_ms"] <= engine["p90_ms"] <= engine["p99_ms"]
        assert engine["runs"] == 5
        assert engine["memory_mb"] > 1


@pytest.mark.parametrize("reference", ["evaluator", "onnxruntime"])
def test_check_names_the_first_node_that_differs(reference):
    """Rounding to bfloat16 changes only the product, and what follows from it."""
    text = """g (float[n, 64] x) => (float[n, 64] y) {
        a = Neg(x)  b = Abs(a)  c = Neg(b)  h = MatMul(c, w)  d = Add(h, a)  e = Neg(d)  y = Abs(e)
    }"""
    model = parse(text, w=normal(64, 64))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="weights")
    line = f"check m.onnx --dim n=16 --vs {reference}"
    assert answer(line)["agrees"]
    if answer(f"{line} --precision bf16 --atol 1")["outputs"]["y"]["largest_error"] < 1e-4:
        pytest.skip("this processor has no bfloat16 products")
    node = answer(f"{line} --precision bf16", 3)["first_node"]
    assert node == {"name": "", "operator": "MatMul", "outputs": ["h"]}


def test_check_finds_a_wrong_operator_on_a_side_branch():
    text = """g (float[3] x) => (float[3] y) {
        a = Neg(x)  b = Abs(a)  c = Exp(x)  r = RandomUniformLike<seed=1.0>(c)  d = Neg(r)
        e = Add(b, d)  y = Abs(e)
    }"""
    onnx.save(parse(text), "m.onnx")
    result = cli("check m.onnx --vs onnxruntime", 3)
    assert "The RandomUniformLike node that makes 'r' is the first" in result.stdout


@pytest.mark.parametrize(
    ("actual", "expected", "agrees"),
    [
        (np.array([np.nan, np.inf, 1.0005]), np.array([np.nan, np.inf, 1]), True),
        (np.array([1.002]), np.array([1.0]), False),
        (np.array(np.nan), np.array(1.0), False),
        (np.array([2**60]), np.array([2**60 + 1]), False),
        (np.ones(2, np.float32), np.ones(2), False),
        (np.ones((1, 2)), np.ones(2), False),
        (np.array(["a"], object), np.array(["b"], object), False),
        ([{"a": 1.0}], [{"a": 1.0001}], True),
        ([{"a": 1.0}], [{"b": 1.0}], False),
        ([], [np.ones(1)], False),
        (None, None, True),
    ],
)
def test_what_counts_as_agreeing(actual, expected, agrees):
    assert (compare(actual, expected, 1e-3, 0).difference is None) == agrees


def test_profile_gives_the_kernels_and_a_trace():
    (kernel,) = answer("profile dense.onnx -i x.npy --runs 2 --trace t.json")["kernels"]
    assert kernel["operations"] == 2 * 2 * 4 * 32
    (event,) = [x for x in json.loads(Path("t.json").read_text())["traceEvents"] if x["ph"] == "X"]
    assert event["args"] == kernel
    assert (event["ts"], event["dur"]) == (0, pytest.approx(kernel["seconds"] * 1e6, abs=1e-3))


def arrows(line):
    diagram = answer(line)
    titles = [box["title"] for box in diagram["boxes"]]
    return [(titles[source], titles[target]) for source, target in diagram["arrows"]]


def test_graph_before_and_after_fusion():
    assert arrows("graph dense.onnx") == [("x", "MatMul"), ("MatMul", "Relu"), ("Relu", "y")]
    fused = [("x", "matrix product"), ("matrix product", "y")]
    assert arrows("graph dense.onnx --fused") == fused
    assert arrows("graph dense.onnx --fused -i x.npy") == fused
    assert answer("graph dense.onnx --fused")["boxes"][1]["details"] == ["MatMul", "Relu"]
    assert "n0 -> n1" in cli("graph dense.onnx").stdout


def test_graph_follows_values_through_branches():
    text = """g (bool c, float[3] x) => (float[3] y) { y = If(c) <
        then_branch = t () => (float[3] a) { a = Exp(x) },
        else_branch = e () => (float[3] b) { b = Neg(x) }> }"""
    onnx.save(parse(text), "m.onnx")
    expected = {("c", "If"), ("x", "Exp"), ("x", "Neg"), ("Exp", "If"), ("Neg", "If"), ("If", "y")}
    assert set(arrows("graph m.onnx")) == expected
    fused = arrows("graph m.onnx --fused")
    assert [fused.count(x) for x in [("x", "pointwise"), ("pointwise", "y")]] == [2, 2]


@pytest.fixture
def odd_names():
    model = parse(DENSE, w=W)
    relu = model.graph.node[1]
    relu.name = relu.output[0] = model.graph.output[0].name = model.graph.name = ODD
    onnx.save(model, "odd.onnx")


@pytest.mark.usefixtures("odd_names")
@pytest.mark.parametrize("command", ["info", "run", "check", "profile --runs 1"])
def test_names_stay_text_on_the_terminal(command):
    output = cli(f"{command} odd.onnx", COLUMNS="200").stdout
    assert "\x1b" not in output
    assert "[red]\\x1b[2J" in output
    assert "]]>\\n[/x]" in output or command.startswith("profile")


@pytest.mark.usefixtures("odd_names")
def test_names_stay_text_in_json():
    assert list(answer("run odd.onnx")["outputs"]) == [ODD]


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
@pytest.mark.usefixtures("odd_names")
def test_names_stay_text_in_svg():
    cli("graph odd.onnx -o g.svg")
    texts = [x.text for x in ElementTree.parse("g.svg").iter("{http://www.w3.org/2000/svg}text")]
    assert texts.count('[red]\\x1b[2J\\N "<b>&amp;]]>\\n[/x]') == 2


def test_graph_says_when_graphviz_is_absent():
    assert "not on the PATH" in cli("graph dense.onnx -o g.svg", 1, PATH="").stderr


def test_exec_runs_a_script_on_onnxjit():
    Path("beside.py").write_text("import onnxruntime")
    Path("script.py").write_text(
        "import sys, numpy as np, onnxjit\n"
        "from beside import onnxruntime as ort\n"
        "assert ort.InferenceSession is onnxjit.InferenceSession\n"
        "np.save('y', ort.InferenceSession('dense.onnx').run(None, {'x': np.load('x.npy')})[0])\n"
        "print(__name__, sys.argv)\n"
        "sys.exit(7)"
    )
    result = script("exec", "script.py", "--help", "-x", "1")
    assert result.stdout == "__main__ ['script.py', '--help', '-x', '1']\n", result.stderr
    assert result.returncode == 7
    np.testing.assert_allclose(np.load("y.npy"), Y, 1e-5, 1e-6)


def test_cache_counts_and_clears_only_its_own_files(monkeypatch):
    assert answer("cache") == {"path": None}
    monkeypatch.setenv("ONNXJIT_CACHE", "store")
    assert script("run", "dense.onnx").returncode == 0
    size = sum(path.stat().st_size for path in Path("store").iterdir())
    Path("store/notes.txt").write_text("mine")
    assert answer("cache")["bytes"] == size > 0
    assert answer("cache --clear")["removed_bytes"] == size
    assert [path.name for path in Path("store").iterdir()] == ["notes.txt"]


def test_profile_counts_only_the_rows_of_a_table_that_are_read():
    text = "g (int64[n] ids) => (y) { [lookup] y = Gather(table, ids) }"
    onnx.save(parse(text, table=normal(1000, 64)), "m.onnx")
    moved = sum(x["bytes"] for x in answer("profile m.onnx --dim n=3 --runs 1")["kernels"])
    assert 2 * 3 * 64 * 4 <= moved < 3 * 3 * 64 * 4


PAGE = (Path(__file__).parent.parent / "docs" / "command-line.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("line", re.findall(r"^onnxjit (\w+ model\.onnx.*)", PAGE, re.M))
def test_the_commands_in_the_manual_run(line):
    if ".svg" in line and not shutil.which("dot"):
        line = line.replace(".svg", ".dot")
    text = (
        "g (float[batch, 4] x) => (float[batch, 32] y) { hidden = MatMul(x, w) y = Relu(hidden) }"
    )
    onnx.save(parse(text, w=W), "model.onnx")
    np.savez("inputs.npz", x=X)
    printed = cli(line.replace("--seconds 5", "--seconds 0")).stdout
    written = re.findall(r"(?:-o|--trace) (\S+)", line)
    assert printed or written
    assert all(Path(name).stat().st_size for name in written)
