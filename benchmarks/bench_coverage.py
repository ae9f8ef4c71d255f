"""How often the table models' 90% sets and intervals hold the truth: on twelve tables, and under copies and groups."""

import warnings

import numpy as np

from benchmarks.bench_suite import GROUPS, folds, is_number, load
from benchmarks.harness import print_header, print_row
from nearkin import TableClassifier, TableRegressor

MOST_TO_REPEAT = 1000


def fitted(X, y, **given):
    return (TableRegressor if is_number(y) else TableClassifier)().fit(X, y, **given)


def covered(model, X, y, **options):
    if isinstance(model, TableClassifier):
        return np.array([label in each for label, each in zip(y, model.predict_set(X, **options), strict=True)])
    low, high = model.predict_interval(X).T
    return ((low <= y) & (y <= high)).to_numpy()


def as_given(X, y):
    """On the suite's folds: the rows scored, their coverage, and the rarest class's without and with per_class."""
    truths, usual, per_class = [], [], []
    for train, test in folds(X):
        model = fitted(X.iloc[train], y.iloc[train])
        truths.append(y.iloc[test])
        usual.append(covered(model, X.iloc[test], y.iloc[test]))
        if not is_number(y):
            per_class.append(covered(model, X.iloc[test], y.iloc[test], per_class=True))
    usual, is_rarest = np.concatenate(usual), np.concatenate(truths) == y.value_counts().idxmin()
    rarest = f"{usual[is_rarest].mean():.0%}, {np.concatenate(per_class)[is_rarest].mean():.0%}" if per_class else ""
    return f"{len(usual):,}", f"{usual.mean():.1%}", rarest


def repeated(X, y):
    """Half the rows, up to 1,000, stored twice; then three times with blurred numbers, in groups. The rest are new."""
    rng = np.random.default_rng(0)
    stored, new = np.split(rng.permutation(len(X)), [min(MOST_TO_REPEAT, len(X) // 2)])
    twice, thrice, new = np.tile(stored, 2), np.tile(stored, 3), new[:4000]
    near, numbers = X.iloc[thrice].copy(), X.select_dtypes("number")
    near[numbers.columns] += 0.01 * numbers.std().to_numpy() * rng.normal(size=(len(near), numbers.shape[1]))
    models = fitted(X.iloc[twice], y.iloc[twice]), fitted(near, y.iloc[thrice], groups=thrice)
    return [f"{covered(model, X.iloc[new], y.iloc[new]).mean():.1%}" for model in models]


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Column .*no stored row has")
    columns = ("rows scored", "covered", "rarest class, and with `per_class`", "copies", "groups")
    print_header("Coverage at 90%", "table", *columns)
    for name, source in GROUPS["suite"].items():
        X, y = load(*source)
        print_row(name, *as_given(X, y), *repeated(X, y))
