"""The corners of ai.onnx.ml that converters rarely reach."""

import operator
from statistics import NormalDist

import numpy as np
import pytest
from harness import check, normal, one_node, oracle, parse
from onnx import numpy_helper

import onnxjit

X = normal(9, 4)
WHOLE = (X * 3).astype(np.int64)
WORDS = np.array([["b", "z"], ["a", "b"]], object)
GAPS = np.where(X > 0.5, np.float32(np.nan), X.round())


def ml(op_type, *inputs, version=3, **attributes):
    named = {f"x{i}": x for i, x in enumerate(inputs)}
    attributes = {
        name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for name, value in attributes.items()
    }
    domains = {"ai.onnx.ml": version}
    return one_node(op_type, named, domain="ai.onnx.ml", domains=domains, **attributes)


def floats(count, seed=0):
    return normal(count, seed=seed).tolist()


SVM = {"support_vectors": floats(24), "kernel_params": [0.3, 0.5, 3.0]}
CASES = [
    ("Scaler", [WHOLE], {"offset": [1.5], "scale": [2.0]}),
    ("Scaler", [X.astype(float)], {"offset": floats(4), "scale": floats(4, 1)}),
    ("Imputer", [GAPS], {"imputed_value_floats": floats(4), "replaced_value_float": np.nan}),
    ("Imputer", [WHOLE], {"imputed_value_int64s": [7], "replaced_value_int64": 1}),
    *(("Normalizer", [X * (X[:, :1] > 0)], {"norm": norm}) for norm in ("MAX", "L1", "L2")),
    ("Normalizer", [WHOLE[0]], {"norm": "L2"}),
    ("ArrayFeatureExtractor", [WORDS[0], np.array([[1], [0], [1]])], {}),
    ("FeatureVectorizer", [WHOLE, WHOLE], {"inputdimensions": [3, 6]}),
    ("OneHotEncoder", [X * 3], {"cats_int64s": [2, -1, 0]}),
    ("OneHotEncoder", [WORDS], {"cats_strings": ["a", "b"]}),
    ("CategoryMapper", [WORDS], {"cats_strings": ["a", "b"], "cats_int64s": [5, 2]}),
    ("CategoryMapper", [WHOLE], {"cats_strings": ["a", "b"], "cats_int64s": [1, -2]}),
    ("LabelEncoder", [WORDS], {"classes_strings": ["b", "a"], "version": 1}),
    ("LabelEncoder", [WHOLE], {"keys_int64s": [3, -4, 0, 1, -1, 9, 2], "values_floats": floats(7)}),
    (
        "LabelEncoder",
        [GAPS],
        {"keys_floats": [0, np.nan, -1.0], "values_int64s": [4, 5, 6], "version": 4},
    ),
    ("LinearRegressor", [X], {"coefficients": floats(8), "targets": 2, "intercepts": floats(2)}),
    (
        "SVMRegressor",
        [X],
        {"coefficients": floats(4), "rho": [0.5], "one_class": 1, "kernel_params": [0.0] * 3},
    ),
    *(
        (
            "SVMRegressor",
            [X],
            {"coefficients": floats(6), "rho": [0.5], "n_supports": 6, "kernel_type": kind, **SVM},
        )
        for kind in ("POLY", "SIGMOID")
    ),
    *(
        (
            "LinearClassifier",
            [WHOLE],
            {
                "coefficients": floats(12),
                "intercepts": [0.0] * 3,
                "classlabels_ints": [7, 3, 5],
                "post_transform": kind,
                "outputs": 2,
            },
        )
        for kind in ("LOGISTIC", "SOFTMAX_ZERO")
    ),
    (
        "SVMClassifier",
        [X],
        {
            "coefficients": floats(12),
            "rho": [0.5, 0, 0],
            "classlabels_strings": list("abc"),
            "kernel_params": [0.0] * 3,
            "outputs": 2,
        },
    ),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), CASES, ids=[c[0] for c in CASES])
def test_agrees_with_onnxruntime(op_type, inputs, attributes):
    check(*ml(op_type, *inputs, **attributes))


def test_probit_is_the_normal_quantile():
    chances = np.array([[1e-6, 0.02, 0.5, 0.7, 0.9999, 0, 1]], np.float32).T
    model, feeds = ml("LinearRegressor", chances, coefficients=[1.0], post_transform="PROBIT")
    quantiles = [*(NormalDist().inv_cdf(float(p)) for p in chances[:-2, 0]), -np.inf, np.inf]
    check(model, feeds, expected=[np.array([quantiles], np.float32).T])


def test_an_unknown_category_may_be_an_error():
    model, feeds = ml("OneHotEncoder", WORDS, cats_strings=["a", "b"], zeros=0)
    with pytest.raises(onnxjit.RunError, match="unknown category"):
        onnxjit.load(model).run(feeds)


def test_a_wrong_number_of_features_is_explained():
    model, feeds = ml("LinearRegressor", X, coefficients=floats(3))
    with pytest.raises(onnxjit.RunError, match="has 4 features, but the model was fitted on 3"):
        onnxjit.load(model).run(feeds)


@pytest.mark.parametrize(
    "node",
    [
        "DictVectorizer<int64_vocabulary=[3, 8, 0]>",
        "CastMap",
        'CastMap<map_form="SPARSE", max_map=5, cast_to="TO_INT64">',
    ],
)
def test_maps_become_rows(node):
    model = parse(f"g (map(int64, float) m) => (y) {{ y = ai.onnx.ml.{node}(m) }}")
    check(model, {"m": {3: 1.5, 0: -2.0}}, {"m": {1: 4.0}})


TESTS = [operator.le, operator.lt, operator.ge, operator.gt, operator.eq, operator.ne]
EDGES = [0.0, 0.1, -0.1, 1.0, 1e-45, 1e300, -1e300, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.int64])
def test_every_kind_of_split_is_exact(dtype):
    """One stump for each mode, threshold and route for NaN, each with a target of its own."""
    stumps = [(m, t, nan) for m in range(len(TESTS)) for t in EDGES for nan in (0, 1)]
    modes, thresholds, missing = map(list, zip(*stumps))
    count, numbers = len(stumps), list(range(len(stumps)))
    if dtype == np.int64:
        x = np.array([-1, 0, 1, 2])
    else:
        with np.errstate(over="ignore"):
            x = np.array(EDGES).astype(dtype)
        x = np.concatenate([x, *(np.nextafter(x, dtype(end)) for end in (np.inf, -np.inf))])
    model, feeds = ml(
        "TreeEnsemble",
        x[:, None],
        version=5,
        tree_roots=numbers,
        nodes_modes=np.array(modes, np.uint8),
        nodes_featureids=[0] * count,
        nodes_splits=np.array(thresholds),
        nodes_missing_value_tracks_true=missing,
        nodes_falsenodeids=numbers,
        nodes_truenodeids=[count + i for i in numbers],
        nodes_falseleafs=[1] * count,
        nodes_trueleafs=[1] * count,
        leaf_targetids=numbers * 2,
        leaf_weights=np.repeat([0.0, 1.0], count),
        n_targets=count,
    )
    truth = [[TESTS[m](v, t) or (nan and v != v) for m, t, nan in stumps] for v in x.tolist()]
    check(model, feeds, expected=[np.array(truth, dtype)])


def forest(kind, targets_of, trees=5, positive=False):
    """Attributes of trees with four leaves, whose nodes have scattered ids."""
    rng = np.random.default_rng(trees)
    ids, leaves = [0, 9, 4, 2, 7, 3, 5], [2, 7, 3, 5]
    votes = [(t, leaf, k) for t in range(trees) for leaf in leaves for k in targets_of(t, leaf)]
    weights = rng.uniform(0 if positive else -1, 1, len(votes)) / trees
    return {
        "nodes_treeids": np.repeat(range(trees), 7).tolist(),
        "nodes_nodeids": ids * trees,
        "nodes_modes": (["BRANCH_LEQ", "BRANCH_GT", "BRANCH_EQ"] + ["LEAF"] * 4) * trees,
        "nodes_featureids": rng.integers(0, 4, 7 * trees).tolist(),
        "nodes_values": rng.choice([-1.0, 0.0], 7 * trees).tolist(),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, 7 * trees).tolist(),
        "nodes_truenodeids": [9, 2, 3, 0, 0, 0, 0] * trees,
        "nodes_falsenodeids": [4, 7, 5, 0, 0, 0, 0] * trees,
        **{
            f"{kind}_{name}": column
            for name, column in zip(("treeids", "nodeids", "ids"), zip(*votes))
        },
        f"{kind}_weights": weights.tolist(),
    }


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize(
    "targets_of",
    [lambda tree, leaf: [min(tree, 2)], lambda tree, leaf: [leaf % 3, tree % 2]],
    ids=["a target for each tree", "mixed targets"],
)
def test_votes_are_aggregated(aggregate, targets_of):
    # The last target may get no vote, and then onnxruntime forgets its base value.
    attributes = {"n_targets": 3, "base_values": [0.5, -1.0, 0.0], **forest("target", targets_of)}
    model, feeds = ml("TreeEnsembleRegressor", GAPS, aggregate_function=aggregate, **attributes)
    check(model, feeds, {"x0": X[:1]})


@pytest.mark.parametrize(
    ("positive", "attributes"),
    [
        (True, {}),
        (False, {}),
        (False, {"post_transform": "LOGISTIC", "base_values": [0.1]}),
    ],
    ids=str,
)
def test_one_score_serves_two_classes(positive, attributes):
    trees = forest("class", lambda tree, leaf: [0], positive=positive)
    labels = {"classlabels_strings": ["no", "yes"]}
    check(*ml("TreeEnsembleClassifier", GAPS, outputs=2, **labels, **trees, **attributes))


def test_shared_subtrees_are_not_copied():
    """Both links of each node lead to the next, so the tree has 2**60 paths."""
    depth = 60
    model, feeds = ml(
        "TreeEnsembleRegressor",
        X,
        nodes_treeids=[0] * (depth + 1),
        nodes_nodeids=range(depth + 1),
        nodes_modes=["BRANCH_LT"] * depth + ["LEAF"],
        nodes_featureids=[1] * (depth + 1),
        nodes_values=floats(depth + 1),
        nodes_truenodeids=range(1, depth + 2),
        nodes_falsenodeids=range(1, depth + 2),
        target_treeids=[0],
        target_nodeids=[depth],
        target_ids=[0],
        target_weights=[2.0],
    )
    check(model, feeds, expected=[np.full((len(X), 1), 2, np.float32)])


def test_no_rows_give_no_scores():
    model, feeds = ml("TreeEnsembleRegressor", X, n_targets=1, **forest("target", lambda *_: [0]))
    check(model, {"x0": X[:0]}, expected=[oracle(model, feeds)[0][:0]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [9, 0, 3, 0, 0, 0, 0]}, "form a loop"),
        ({"nodes_truenodeids": [9, 2, 8, 0, 0, 0, 0]}, "node 8 of tree 0, which is absent"),
        ({"nodes_nodeids": [0, 9, 4, 2, 7, 3, 3]}, "two nodes with one id"),
        ({"nodes_featureids": [-1] * 7}, "a feature's number is -1"),
        ({"nodes_values": [0.0]}, "differ in length"),
        ({"target_ids": [0, 0, 0, 1]}, "class or target is 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_trees_are_refused(change, message):
    attributes = forest("target", lambda *_: [0], trees=1) | change
    with pytest.raises(onnxjit.ModelError, match=message):
        onnxjit.load(ml("TreeEnsembleRegressor", X, n_targets=1, **attributes)[0])


def test_trees_need_all_their_features():
    model, _ = ml("TreeEnsembleRegressor", X, n_targets=1, **forest("target", lambda *_: [0]))
    with pytest.raises(
        onnxjit.RunError, match=r"read 4 features, but its input has shape \[9, 2\]"
    ):
        onnxjit.load(model)(X[:, :2])


@pytest.mark.parametrize(
    "keys",
    [
        [f"w{i}" for i in range(5)],
        [f"w{i}" for i in range(300)],
        [7, -3, 4, 200],
        [7, -3, 4, 10**12],
        [2**63 - 1, 2**63 - 4],
    ],
    ids=["few strings", "many strings", "close", "far apart", "largest"],
)
def test_each_way_to_look_a_label_up(keys):
    strings = isinstance(keys[0], str)
    others = ["", "w", "x1"] if strings else [5, -4, 201, -(2**63), 2**63 - 2]
    x = np.array([*keys[::-1], *others], object if strings else np.int64)
    listed = {"keys_strings" if strings else "keys_int64s": keys}
    values = [10 * i for i in range(len(keys))]
    model, feeds = one_node(
        "LabelEncoder", {"x": x}, domain="ai.onnx.ml", values_int64s=values, **listed
    )
    check(model, feeds, expected=[np.array(values[::-1] + [-1] * len(others))])
