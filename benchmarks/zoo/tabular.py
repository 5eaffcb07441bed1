"""Classic models for wider.py, trained on scikit-learn's digits and on generated tables."""

from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
import onnx
import onnxmltools
import xgboost
import zoo
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn import datasets, decomposition, ensemble, linear_model, neighbors, preprocessing, svm
from sklearn.pipeline import make_pipeline
from zoo import Cases, Recipe


def batches(x: np.ndarray, name: str) -> Cases:
    return {f"{count}rows": {name: x[np.arange(count) % len(x)]} for count in (1, 777)}


def on_digits(model, path: Path) -> Cases:
    x, y = zoo.digits()
    zoo.from_sklearn(model.fit(x, y), x, path)
    return batches(x[::-1] + np.float32(0.37) * zoo.normal(*x.shape), "X")


def boosted(model, convert, path: Path) -> Cases:
    x, y = datasets.make_regression(5000, 30, n_informative=20, random_state=0)
    converted = convert(model.fit(x, y), initial_types=[("X", FloatTensorType([None, 30]))])
    onnx.save(converted, path)
    return batches(x.astype(np.float32), "X")


LOGISTIC = make_pipeline(
    preprocessing.StandardScaler(), decomposition.PCA(30), linear_model.LogisticRegression()
)
RECIPES: dict[str, Recipe] = {
    "logistic": partial(on_digits, LOGISTIC),
    "svm": partial(on_digits, svm.SVC()),
    "neighbours": partial(on_digits, neighbors.KNeighborsClassifier()),
    "boosted-classes": partial(on_digits, ensemble.GradientBoostingClassifier(n_estimators=30)),
    "xgboost": partial(
        boosted, xgboost.XGBRegressor(n_estimators=300), onnxmltools.convert_xgboost
    ),
    "lightgbm": partial(
        boosted, lightgbm.LGBMRegressor(n_estimators=300, verbose=-1), onnxmltools.convert_lightgbm
    ),
}
