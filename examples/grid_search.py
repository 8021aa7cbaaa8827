"""Tune a classifier of handwritten digits, with every fit run on the cluster.

    pip install scikit-learn
    python examples/grid_search.py

Importing taskyard gives joblib the backend of that name. The search itself is plain scikit-learn.
"""

import joblib
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

import taskyard  # noqa: F401


def new_search() -> GridSearchCV:
    return GridSearchCV(SVC(), {"C": [0.1, 1, 10], "gamma": [0.0001, 0.001, 0.01]}, cv=3)


def main() -> None:
    with joblib.parallel_config(backend="taskyard", n_jobs=-1):
        search = new_search().fit(*load_digits(return_X_y=True))
    print(f"best of {len(search.cv_results_['params'])}: {search.best_params_}, accuracy {search.best_score_:.4f}")


if __name__ == "__main__":
    main()
