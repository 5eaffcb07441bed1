"""What is beyond a stated limit is refused, and what is merely large loads in linear time."""

import sys

import numpy as np
import onnx
import pytest
from harness import assert_same, normal, oracle, parse
from onnx import helper, numpy_helper
from test_loading import refusal

import onnxjit
from onnxjit.errors import RunError, UnsupportedError
from onnxjit.ir import trace
from onnxjit.runtime import budget, cores

X = normal(3, 16)


def with_functions(bodies):
    """A model that calls the last of these functions, each given as the operators in its chain."""
    model = parse(f"g (float[n, 16] x) => (y) {{ y = f.{list(bodies)[-1]}(x) }}", domains={"f": 1})
    for name, calls in bodies.items():
        nodes = [
            helper.make_node(op, [f"v{i}"], [f"v{i + 1}"], domain="f" if op in bodies else "")
            for i, op in enumerate(calls)
        ]
        ends = ["v0"], [f"v{len(calls)}"]
        model.functions.append(helper.make_function("f", name, *ends, nodes, model.opset_import))
    return model


def nested_functions(depth, calls):
    return with_functions(
        {"F0": ["Neg"]} | {f"F{i + 1}": [f"F{i}"] * calls for i in range(depth - 1)}
    )


def test_recursive_functions_are_refused():
    assert "'F' calls itself" in refusal(with_functions({"F": ["Neg", "F"]}))
    assert "'G' calls itself" in refusal(with_functions({"F": ["G"], "G": ["F"]}))


def test_functions_nest_32_deep():
    assert_same(onnxjit.load(nested_functions(32, 1))(X), -X)
    for depth in (33, 5000):
        assert "nest 33 deep" in refusal(nested_functions(depth, 1), UnsupportedError)


def test_a_small_file_that_expands_to_billions_of_nodes_is_refused():
    assert "the limit is 500,000" in refusal(nested_functions(32, 2), UnsupportedError)


def nested_loops(depth):
    text = "y = Concat<axis = 0>(x, x)"
    for _ in range(depth):
        text = f"y = Loop(k, , x) <body = b (int64 i, bool c, float[] x) => (c, y) {{ {text} }}>"
    return parse(f"g (float[3, 16] x, int64 k) => (y) {{ {text} }}")


def test_loops_nest_8_deep():
    assert_same(onnxjit.load(nested_loops(8))(X, np.array(1)), np.concatenate([X, X]))
    assert "loops nest 9 deep" in refusal(nested_loops(25), UnsupportedError)


def test_subgraphs_beyond_what_protobuf_reads_are_called_too_deep():
    model = parse("g (bool c) => (y) { }")
    graph = model.graph
    for _ in range(200):
        node = graph.node.add(op_type="If", input=["c"], output=["y"])
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
    for source in (model, model.SerializeToString()):
        assert "nest" in refusal(source)


def test_a_value_has_up_to_64_axes():
    def model(rank):
        text = "g (float[n, 16] x) => (y) { u = Unsqueeze(x, axes) y = Neg(u) }"
        return parse(text, axes=np.arange(rank - 2))

    assert_same(onnxjit.load(model(64))(X).reshape(X.shape), -X)
    assert "rank 65, and the limit is 64" in refusal(model(65), UnsupportedError)
    for length, phrase in [(4096, "rank 4096"), (10**9, "1,000,000,000 sizes")]:
        fed = parse(f"g (float[n] x, int64[{length}] s) => (y) {{ y = Reshape(x, s) }}")
        assert phrase in refusal(fed, UnsupportedError)


def test_a_negative_size_from_an_attribute_is_refused():
    node = 'y = ai.onnx.ml.CastMap<map_form = "SPARSE", max_map = -7>(m)'
    with pytest.raises(onnxjit.ModelError, match=r"make float32\[1, -7\]"):
        onnxjit.load(parse(f"g (map(int64, float) m) => (y) {{ {node} }}"))({3: 1.5})


def test_a_sparse_tensor_that_is_vast_when_dense_is_refused():
    model = parse("g (float[n] x) => (y) { y = Add(x, s) }")
    values, places = numpy_helper.from_array(X[0, :1], "s"), numpy_helper.from_array(np.int64([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2**20] * 2))
    assert "over 2 GB when dense" in refusal(model, UnsupportedError)


@pytest.mark.parametrize(("side", "is_folded"), [(8, True), (16_000, False)])
def test_costly_constants_are_left_to_the_run(monkeypatch, side, is_folded):
    computed, compute = [], trace.compute

    def record(primitive, *rest):
        computed.append(type(primitive).__name__)
        return compute(primitive, *rest)

    monkeypatch.setattr(trace, "compute", record)
    nodes = "c = Add(column, row) p = MatMul(c, c) r = ReduceSum(p) y = Add(x, r)"
    lines = {"column": normal(side, 1), "row": normal(1, side)}
    onnxjit.load(parse(f"g (float x) => (y) {{ {nodes} }}", **lines))
    assert ("Contract" in computed) == is_folded


def test_arithmetic_on_sizes_that_squares_itself_stays_small():
    steps = " ".join(f"t{i} = Add(s{i}, one) s{i + 1} = Mul(s{i}, t{i})" for i in range(40))
    model = parse(f"g (float[n] x) => (s40) {{ s0 = Shape(x) {steps} }}", one=[1])
    expected = np.array([3])
    for _ in range(40):
        expected *= expected + 1
    assert_same(onnxjit.load(model)(normal(3)), expected)


def chain(length):
    """Layers with weights of their own, a residual and a softmax."""
    nodes, weights = [], {}
    for i in range(length // 5):
        weights |= {f"w{i}": normal(16, 16, seed=i), f"b{i}": normal(16, seed=i)}
        nodes.append(f"p{i} = MatMul(v{i}, w{i}) q{i} = Add(p{i}, b{i}) r{i} = Relu(q{i})")
        nodes.append(f"s{i} = Add(r{i}, v{i}) v{i + 1} = Softmax(s{i})")
    return parse(f"g (float[n, 16] v0) => (v{length // 5}) {{ {' '.join(nodes)} }}", **weights)


def test_loading_takes_calls_in_proportion_to_the_nodes():
    def calls(model):
        count = 0

        def tally(*_):
            nonlocal count
            count += 1

        sys.setprofile(tally)
        try:
            onnxjit.load(model, threads=1)
        finally:
            sys.setprofile(None)
        return count

    _, few, more, most = (calls(chain(length)) for length in (5, 25, 75, 275))
    assert (most - more) / 200 < 1.05 * (more - few) / 50


def have_memory(monkeypatch, size):
    """Makes it seem that the process may have so many bytes, and holds none."""
    monkeypatch.setattr(budget, "usable_memory", lambda: size)
    monkeypatch.setattr(budget, "own_memory", lambda: 0)


@pytest.mark.parametrize("last", ["y = Identity(c)", "y = CumSum(c, zero)"])
def test_memory_that_the_system_would_grant_but_lacks_is_refused(monkeypatch, last):
    have_memory(monkeypatch, 10**8)
    text = f"g (float[n, 0] x) => (y) {{ s = Shape<end = 1>(x) c = ConstantOfShape(s) {last} }}"
    session = onnxjit.load(parse(text, zero=0))
    with pytest.raises(RunError, match=r"at least 0\.4 GB of memory, but .* 0\.1 GB"):
        session(np.empty((10**8, 0), np.float32))
    assert_same(session(np.empty((5, 0), np.float32)), np.zeros(5, np.float32))


LOOP = "Loop(k, yes) <body = l (int64 i, bool c) => (d, r) { d = Identity(c) r = Neg(b) }>"
HUNGRY = {
    "an output": "[culprit] y = Add(a, b)",
    "a value in the arena": "s = Add(a, b) [culprit] c = CumSum(s, zero) y = ReduceMax(c)",
    "the keys of a sort": "[culprit] s = Add(a, b) y, i = TopK(s, one)",
    "one of two equal kernels": """
        u = CumSum(a, zero) e = Add(u, b) f = Reshape(e, column) [culprit] y = CumSum(f, zero)""",
    "a scan output": f"k = Size(a) [culprit] s = {LOOP} y = ReduceMax(s)",
}


@pytest.mark.parametrize("name", HUNGRY)
def test_a_refusal_for_memory_names_the_node_that_wants_it(monkeypatch, name):
    have_memory(monkeypatch, 10**7)
    text = f"g (float[n, 1] a, float[m] b) => (y) {{ {HUNGRY[name]} }}"
    model = parse(text, zero=0, one=[1], yes=True, column=[-1, 1])
    for session in map(onnxjit.load, [model] * 2):
        with pytest.raises(RunError, match=r"^Node 'culprit' .*memory"):
            session(normal(2000, 1), normal(2000))
        feeds = {"a": normal(3, 1), "b": normal(4)}
        assert_same(session.run(feeds)["y"], oracle(model, feeds)[0])


def test_outputs_that_fit_one_by_one_but_not_together_are_refused(monkeypatch):
    have_memory(monkeypatch, 10**7)
    text = "g (float[n] x) => (y, z) { y = Neg(x) [culprit] z = Abs(x) }"
    session = onnxjit.load(parse(text))
    with pytest.raises(RunError, match=r"^Node 'culprit' .*memory"):
        session(np.ones(1_500_000, np.float32))
    assert session(np.ones(1_100_000, np.float32))[1].all()


def test_what_the_process_already_holds_counts_against_a_run(monkeypatch):
    session = onnxjit.load(
        parse("g (float[n, 1] a, float[m] b) => (y) { [culprit] y = Add(a, b) }")
    )
    a, b = normal(5000, 1), normal(5000)
    limit = cores.own_memory() + 150_000_000
    monkeypatch.setattr(budget, "usable_memory", lambda: limit)
    monkeypatch.setattr(budget, "_NOTABLE_SHARE", 1024)
    other = np.ones(100_000_000, np.uint8)
    with pytest.raises(
        RunError, match=r"^Node 'culprit' .* needs 0.1 GB more, but .* already holds"
    ):
        session(a, b)
    del other
    assert session(a, b)[-1, -1] == a[-1, 0] + b[-1]


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    """Puts the process, as far as it can tell, on 16 cores and in cgroups with these files."""

    def join(membership, files):
        for name, text in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(cores, "_CGROUP", tmp_path)
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return join


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "400000 100000"}, 4),
        ("0::/a", {"other/cpu.max": "100000 100000"}, 16),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}, 1),
        ("3:cpu:/a", {"cpu/a/cpu.cfs_quota_us": "-1", "cpu/a/cpu.cfs_period_us": "100"}, 16),
    ],
)
def test_the_default_thread_count_follows_affinity_and_quotas(cgroup, membership, files, threads):
    cgroup(membership, files)
    assert onnxjit.load(chain(5), optimize="none").threads == threads


@pytest.mark.parametrize(
    ("text", "threads"), [("5", 5), ("5,2", 5), ("99", 16), ("0", 16), ("", 16)]
)
def test_omp_num_threads_caps_the_default(cgroup, monkeypatch, text, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert cores.usable_cores() == threads


@pytest.mark.skipif(sys.platform == "win32", reason="it has no cgroups")
def test_the_cgroup_limits_memory(cgroup):
    cgroup("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "123456789"})
    assert cores.usable_memory.__wrapped__() == 123456789
