"""What each heuristic of the metric's learner buys: the suite's loss with it switched off, over the loss with it."""

import warnings
from unittest import mock

import numpy as np

from benchmarks.bench_suite import GROUPS, load, measure, ours
from benchmarks.bench_tables import large_table
from benchmarks.harness import best_time, print_header, print_row
from nearkin import TableRegressor
from nearkin.tabular import fitting, weights

UNTHAWED = mock.patch.object(weights, "_thawed", lambda _, fit: fit)
UNHUSHED = mock.patch.object(weights, "_hushed", lambda fit: fit)
UNPRUNED = mock.patch.object(fitting, "_FEWEST_TO_PRUNE", np.inf)


def without_trees(X, y):
    """As on a table of under 500 rows, where alone the weak columns are hushed."""
    return X, ours(X, y)[1].set_params(trees=False)


def suite_losses(contender):
    return np.array([measure(contender, *load(*source))[0] for source in GROUPS["suite"].values()])


def losses():
    print_header("Loss without a heuristic, over the loss with it", "heuristic", "geometric mean", "least", "most")
    for name, contender, switch in (("thawing", ours, UNTHAWED), ("hushing, no trees", without_trees, UNHUSHED)):
        usual = suite_losses(contender)
        with switch:
            ratios = suite_losses(contender) / usual
        ends = (f"{ratios[at]:.3f} ({list(GROUPS['suite'])[at]})" for at in (ratios.argmin(), ratios.argmax()))
        print_row(name, f"{np.exp(np.log(ratios).mean()):.3f}", *ends)


def pruning(rows=100_000):
    print_header(f"Negligible columns, {rows:,} rows of 24", "they are", "predict 10,000 (s)", "R²")
    X, y = large_table(rows + 10_000)
    dropped = TableRegressor().fit(X[:rows], y[:rows])
    with UNPRUNED:
        kept = TableRegressor().fit(X[:rows], y[:rows])
    for name, model in {"dropped": dropped, "kept": kept}.items():
        print_row(name, *best_time(lambda model=model: model.score(X[rows:], y[rows:])))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*no stored row has")
    losses()
    pruning()
