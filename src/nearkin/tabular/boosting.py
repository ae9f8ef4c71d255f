"""Grow boosted trees with LightGBM. They find the thresholds and interactions that a smooth model blurs."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from nearkin._arrays import FloatArray
from nearkin.tabular.first_guess import FoldModel, Trees
from nearkin.tabular.network import Examples, Fold

if TYPE_CHECKING:
    import lightgbm

# Greedy splits find sharp steps and random ones follow smooth trends, so a mix of the two styles does both.
GREEDY = {
    "num_leaves": 14,
    "learning_rate": 0.08,
    "feature_fraction": 0.6,
    "feature_fraction_bynode": 0.5,
    "bagging_fraction": 0.8,
    "lambda_l2": 5,
}
RANDOM = {"num_leaves": 24, "learning_rate": 0.1, "feature_fraction": 0.8, "extra_trees": True, "lambda_l2": 3}
_PILOT = {"num_leaves": 14, "learning_rate": 0.25, "lambda_l2": 5, "max_bin": 15}
_SHARED = {
    # Our own threads run the folds, which gives the same trees on any number of cores and is safe to fork.
    "num_threads": 1,
    "verbosity": -1,
    "force_col_wise": True,
    "use_missing": False,
    "feature_pre_filter": False,
    "boost_from_average": False,
    "bin_construct_sample_cnt": 20_000,
    "min_data_in_bin": 1,
    "min_data_in_leaf": 4,
    "bagging_freq": 1,
    "max_depth": 9,
}
_MOST_ROUNDS = 600
_MOST_TREES = 2400
_MOST_ROWS_TIMES_TREES = 12_000_000  # This keeps a large table's trees few enough to score all its rows.
_PILOT_ROUNDS = 30
# Trees stop growing once this many rounds have not lowered the held-out loss by the least gain.
_PATIENCE = 24
_LEAST_GAIN = 3e-5
_LEAST_SPLIT_GAIN = 1e-3
_ROWS_OF_PLAIN_STYLE = 6400  # The styles are meant for up to this many rows.


def has_lightgbm() -> bool:
    """Whether LightGBM can be loaded. If not, a warning says why."""
    try:
        import lightgbm  # noqa: F401
    except OSError as error:
        warnings.warn(
            f"LightGBM cannot start ({error}), so this model is fitted without trees and may be less accurate. "
            "It needs OpenMP: 'apt install libgomp1' or 'brew install libomp'.",
            stacklevel=2,
        )
        return False
    return True


def fit_trees(fold: Fold, style: dict[str, Any]) -> tuple[FoldModel, FloatArray]:
    """Trees that grow until they stop improving on the held-out rows, and what each input gained them."""
    rows, outputs = fold.training.outcomes.shape
    rounds = min(_MOST_ROUNDS, _MOST_TREES // outputs, _MOST_ROWS_TIMES_TREES // (rows * outputs))
    boosters = _boost(fold, style, rounds)
    trees = Trees.sum_of([read_trees(booster, first_output) for first_output, booster in enumerate(boosters)])
    return FoldModel(np.zeros(outputs), (trees,)), _gains(boosters)


def pilot_gains(fold: Fold) -> FloatArray:
    """What each input gains in a short run, which is enough to tell the useful inputs of a wide table."""
    return _gains(_boost(fold, _PILOT, _PILOT_ROUNDS))


def read_trees(booster: "lightgbm.Booster", first_output: int = 0) -> Trees:
    """A booster's trees as arrays, so that a saved model holds no pickle and predicts without LightGBM."""
    nodes: list[tuple[int, float, int, int, float]] = []

    def numbered(item: dict[str, Any]) -> Any:
        """Replace each node of the dump by its number. The parser finishes a node's children before the node."""
        if "leaf_value" in item:
            nodes.append((0, 0.0, len(nodes), len(nodes), item["leaf_value"]))
        elif "split_feature" in item:
            nodes.append((item["split_feature"], item["threshold"], item["left_child"], item["right_child"], 0.0))
        else:
            return item
        return len(nodes) - 1

    dump = booster.dump_model(object_hook=numbered)
    roots = [tree["tree_structure"] for tree in dump["tree_info"]]
    outputs = first_output + np.arange(len(roots)) % dump["num_tree_per_iteration"]
    splits, exact, left, right, values = np.array(nodes).T
    # The inputs are float32, so the largest float32 that is not above a threshold divides them in the same way.
    rounded = exact.astype(np.float32)
    thresholds = np.where(rounded > exact, np.nextafter(rounded, np.float32(-np.inf)), rounded)
    return Trees.of(roots, outputs, splits, thresholds, np.column_stack([left, right]), values)


def _boost(fold: Fold, style: dict[str, Any], rounds: int) -> "list[lightgbm.Booster]":
    """One booster for all the classes, or one for each output of a regression."""
    import lightgbm

    settings = _settings(fold, style)
    outputs = fold.training.outcomes.shape[1]

    def dataset(rows: Examples, output: int, reference: lightgbm.Dataset | None = None) -> lightgbm.Dataset:
        if settings["objective"] == "multiclass":
            labels, offsets = rows.outcomes.argmax(axis=1), rows.offsets
        else:
            labels, offsets = rows.outcomes[:, output].copy(), rows.offsets[:, output].copy()
        return lightgbm.Dataset(rows.inputs, labels, reference, rows.weights, init_score=offsets, params=settings)

    patience = _PATIENCE if outputs == 1 else _PATIENCE // 2
    boosters = []
    for output in range(1 if settings["objective"] == "multiclass" else outputs):
        training = dataset(fold.training, output)
        held_out = dataset(fold.held_out, output, training)
        stopping = lightgbm.early_stopping(patience, verbose=False, min_delta=_LEAST_GAIN * _loss_scale(fold))
        booster = lightgbm.train(
            settings, training, rounds, [held_out], callbacks=[stopping], keep_training_booster=True
        )
        boosters.append(booster)
    return boosters


def _settings(fold: Fold, style: dict[str, Any]) -> dict[str, Any]:
    rows, outputs = fold.training.outcomes.shape
    settings = _SHARED | style | {"seed": fold.seed, "min_gain_to_split": _LEAST_SPLIT_GAIN * _loss_scale(fold)}
    if fold.link.name == "identity":
        settings["objective"] = "regression"
    elif fold.link.name == "log":
        # By default LightGBM halves every step of this objective. A bound on the steps is as safe, and faster.
        settings |= {"objective": "poisson", "poisson_max_delta_step": 0.05, "max_delta_step": 2.0}
    elif outputs == 1:
        settings["objective"] = "binary"
    else:
        settings |= {"objective": "multiclass", "num_class": outputs}
    if fold.signs.any():
        settings["monotone_constraints"] = fold.signs.tolist()
    # With few rows, most of the time goes into trying thresholds that the rows cannot tell apart.
    settings.setdefault("max_bin", int(np.clip(rows // 30, 63, 255)))
    # More rows bear larger trees and longer steps. With more outputs there are fewer rounds, so steps are longer too.
    growth = max(1.0, rows / _ROWS_OF_PLAIN_STYLE) ** 0.5
    settings["num_leaves"] = round(style["num_leaves"] * growth)
    settings["learning_rate"] = min(0.25, style["learning_rate"] * growth**0.7 * outputs**0.3)
    return settings


def _loss_scale(fold: Fold) -> float:
    """The size of the losses. Amounts on the log scale are not standardised, and may vary very little."""
    return min(1.0, float(fold.training.outcomes.var())) if fold.link.name == "log" else 1.0


def _gains(boosters: "list[lightgbm.Booster]") -> FloatArray:
    return np.sum([booster.feature_importance("gain") for booster in boosters], axis=0)
