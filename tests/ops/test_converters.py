"""Fitted scikit-learn, LightGBM and XGBoost models, as their converters write them."""

import lightgbm
import numpy as np
import onnxmltools
import pytest
import skl2onnx
import xgboost
from harness import check, normal
from onnxmltools.convert.common import data_types as booster_types
from skl2onnx.common import data_types
from sklearn import ensemble, linear_model, preprocessing, svm, tree
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline

import onnxjit

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

X = normal(400, 6)
X[:, 5] = np.random.default_rng(0).integers(0, 12, len(X))
GAPS = np.where(normal(400, 6, seed=1) > 1, np.float32(np.nan), X)
VALUE = X[:, 0] * X[:, 1] + X[:, 2] + X[:, 5] % 3 - 1
TWO = (VALUE > 0).astype(np.int64)
FOUR = np.digitize(VALUE, [-1, 0, 1])
NAMES = np.array(["cold", "cool", "warm", "hot"])[FOUR]
FEW = {"n_estimators": 8, "random_state": 0}


def check_batches(model, x):
    name = model.graph.input[0].name
    check(model, {name: x[300:]}, {name: x[:1]})


def named(cases):
    return pytest.mark.parametrize(
        ("estimator", "x", "y"), cases, ids=[type(case[0]).__name__ for case in cases]
    )


@named(
    [
        (tree.DecisionTreeClassifier(random_state=0), GAPS, NAMES),
        (ensemble.RandomForestClassifier(**FEW), GAPS, NAMES),
        (ensemble.RandomForestClassifier(**FEW), X, TWO),
        (ensemble.ExtraTreesRegressor(**FEW), X, np.stack([VALUE, -TWO], 1)),
        (ensemble.GradientBoostingClassifier(**FEW), X, FOUR),
        (ensemble.GradientBoostingClassifier(**FEW), X, TWO),
        (ensemble.GradientBoostingRegressor(**FEW), X, VALUE),
        (ensemble.IsolationForest(n_estimators=3, random_state=0), X, TWO),
        (linear_model.LogisticRegression(), X, NAMES),
        (linear_model.RidgeClassifier(), X, TWO),
        (linear_model.Ridge(), X, VALUE),
        (svm.SVC(probability=True, random_state=0), X, NAMES),
        (svm.SVC(probability=True, random_state=0, kernel="poly"), X, TWO),
        (svm.SVC(kernel="linear"), X, FOUR),
        (svm.SVC(), X, TWO),
        (svm.SVR(), X, VALUE),
        (svm.OneClassSVM(nu=0.05), X, TWO),
        (
            make_pipeline(
                SimpleImputer(),
                preprocessing.StandardScaler(),
                preprocessing.Normalizer(),
                linear_model.SGDClassifier("log_loss", random_state=0),
            ),
            GAPS,
            NAMES,
        ),
    ]
)
def test_scikit_learn(estimator, x, y):
    estimator.fit(x[:300], y[:300])
    model = skl2onnx.to_onnx(estimator, x[:1], target_opset={"": 18, "ai.onnx.ml": 3})
    check_batches(model, x)


def test_a_forest_on_doubles_predicts_as_scikit_learn_does():
    x = X.astype(np.float64)
    estimator = ensemble.RandomForestRegressor(**FEW).fit(x[:300], VALUE[:300])
    session = onnxjit.load(skl2onnx.to_onnx(estimator, x[:1]))
    np.testing.assert_allclose(session(x[300:])[:, 0], estimator.predict(x[300:]), 1e-5, 1e-6)


def test_a_pipeline_over_string_columns():
    x = np.stack([NAMES, np.roll(NAMES, 1)], 1).astype(object)
    columns = make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [0]),
        (preprocessing.OrdinalEncoder(), [1]),
    )
    pipeline = make_pipeline(columns, linear_model.LogisticRegression()).fit(x, TWO)
    x[-1, 0] = "unheard of"
    types = [("x", data_types.StringTensorType([None, 2]))]
    check_batches(skl2onnx.to_onnx(pipeline, initial_types=types), x)


@pytest.mark.parametrize("vectorizer", [CountVectorizer, TfidfVectorizer])
def test_a_text_pipeline(vectorizer):
    words = ["Red", "green", "the", "blue,", "sky!", "a", "sea"]
    rng = np.random.default_rng(0)
    texts = np.array([" ".join(rng.choice(words, rng.integers(3, 9))) for _ in X], object)
    pipeline = make_pipeline(vectorizer(ngram_range=(1, 2)), MultinomialNB()).fit(texts, NAMES)
    types = [("x", data_types.StringTensorType([None, 1]))]
    options = {vectorizer: {"locale": "C"}}
    check_batches(skl2onnx.to_onnx(pipeline, initial_types=types, options=options), texts[:, None])


def test_a_pipeline_over_dicts():
    rows = [{"a": float(row[0]), name: 1.0} for row, name in zip(X, NAMES.tolist())]
    pipeline = make_pipeline(DictVectorizer(), linear_model.Ridge()).fit(rows, VALUE)
    kind = data_types.DictionaryType(
        data_types.StringTensorType([]), data_types.FloatTensorType([])
    )
    check(skl2onnx.to_onnx(pipeline, initial_types=[("x", kind)]), {"x": rows[0]}, {"x": rows[5]})


BOOSTER_INPUT = [("x", booster_types.FloatTensorType([None, 6]))]
QUIET = {**FEW, "n_jobs": 1, "verbose": -1, "min_data_per_group": 5, "cat_smooth": 1}


@named(
    [
        (lightgbm.LGBMClassifier(**QUIET), GAPS, NAMES),
        (lightgbm.LGBMClassifier(**QUIET), GAPS, TWO),
        (lightgbm.LGBMRegressor(**QUIET), GAPS, VALUE),
    ]
)
def test_lightgbm_with_categories(estimator, x, y):
    estimator.fit(x[:300], y[:300], categorical_feature=[5])
    check_batches(onnxmltools.convert_lightgbm(estimator, initial_types=BOOSTER_INPUT), x)


@named(
    [
        (xgboost.XGBClassifier(**FEW, n_jobs=1), GAPS, FOUR),
        (xgboost.XGBClassifier(**FEW, n_jobs=1), GAPS, TWO),
        (xgboost.XGBRegressor(**FEW, n_jobs=1), GAPS, VALUE),
    ]
)
def test_xgboost(estimator, x, y):
    estimator.fit(x[:300], y[:300])
    check_batches(onnxmltools.convert_xgboost(estimator, initial_types=BOOSTER_INPUT), x)
