"""DoubleML's average treatment effect for the arrays in a file, with boosted trees or linearly."""

import json
import sys
import time

import numpy as np
from doubleml import DoubleMLData, DoubleMLIRM
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

LEARNERS = {
    "trees": (HistGradientBoostingRegressor(), HistGradientBoostingClassifier()),
    "linear": [make_pipeline(StandardScaler(), x) for x in (RidgeCV(), LogisticRegression())],
}

if __name__ == "__main__":
    arrays, started = np.load(sys.argv[1]), time.process_time()
    np.random.seed(0)  # noqa: NPY002 (its folds come from this generator)
    data = DoubleMLData.from_arrays(arrays["x"], arrays["y"], arrays["d"])
    fit = DoubleMLIRM(data, *LEARNERS[sys.argv[2]]).fit()
    print(json.dumps([fit.coef[0], *fit.confint().to_numpy()[0], time.process_time() - started]))
