"""LeaveOneOutSearch beside a 5-fold GridSearchCV of scikit-learn's k-NN."""

from sklearn import neighbors
from sklearn.datasets import load_digits, make_classification, make_friedman1
from sklearn.model_selection import GridSearchCV

import nearkin
from benchmarks.harness import best_time, print_header, print_row

GRID = {"n_neighbors": range(1, 31), "weights": ["uniform", "distance"]}
SETS = {
    "digits, 1,797 x 64": ("KNeighborsClassifier", load_digits(return_X_y=True)),
    "4 classes, 10,000 x 20": (
        "KNeighborsClassifier",
        make_classification(10_000, n_informative=8, n_classes=4, random_state=0),
    ),
    "Friedman 1, 5,000 x 10": ("KNeighborsRegressor", make_friedman1(5_000, random_state=0)),
}


def main():
    print_header(
        "k = 1..30 and two weightings, in seconds", "data", "LeaveOneOutSearch", "GridSearchCV", "lead", "best scores"
    )
    for label, (kind, (X, y)) in SETS.items():
        searches = (
            nearkin.LeaveOneOutSearch(getattr(nearkin, kind)(), GRID),
            GridSearchCV(getattr(neighbors, kind)(n_jobs=-1), GRID),
        )
        searches[0].fit(X, y)
        ours, theirs = (best_time(lambda each=each, X=X, y=y: each.fit(X, y), budget=1)[0] for each in searches)
        assert abs(searches[0].best_score_ - searches[1].best_score_) < 0.03
        print_row(
            label, ours, theirs, f"{theirs / ours:.0f}x", ", ".join(f"{each.best_score_:.3f}" for each in searches)
        )


if __name__ == "__main__":
    main()
