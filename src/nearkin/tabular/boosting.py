"""Boosted trees, which see the thresholds and interactions that attribute weights cannot. LightGBM grows them."""

import re
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray
from nearkin.encoding.trees import Trees

if TYPE_CHECKING:
    import lightgbm

# LightGBM keeps the levels that go left as the bits of 32-bit words, and one word is all that is read here.
MOST_CODES = 32
_MOST_ROUNDS, _MOST_TREES = 600, 2400
# Rounds times rows, so that a large table's trees are few enough to score all its rows.
_MOST_ROW_ROUNDS = 15_000_000
_PATIENCE = 24
# Of more features than the first, a short pilot run picks the second.
_MANY_FEATURES, _PICKED_FEATURES, _PILOT_ROUNDS = 100, 60, 30
# The folds take turns. Greedy splits find sharp steps and random ones follow smooth trends, so their mean does both.
_STYLES: tuple[dict[str, Any], ...] = (
    {"num_leaves": 14, "learning_rate": 0.08, "feature_fraction_bynode": 0.3, "bagging_fraction": 0.8, "lambda_l2": 5},
    {"num_leaves": 24, "learning_rate": 0.1, "feature_fraction": 0.8, "extra_trees": True, "lambda_l2": 3},
)
_FIXED = {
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
    "min_data_per_group": 10,
    "cat_l2": 5,
    "bagging_freq": 1,
    "max_depth": 9,
}


class Fold(NamedTuple):
    """Rows to learn from, except for those ``held`` out. The ``coded`` features are codes below ``MOST_CODES``.

    ``outcomes`` are the codes of classes whose frequencies are ``priors``, or a column for each standardised output.
    """

    features: AnyArray
    coded: IntArray
    outcomes: AnyArray
    priors: FloatArray | None
    weights: FloatArray
    held: BoolArray
    number: int
    seed: int

    @property
    def outputs(self) -> int:
        return score_count(self.outcomes, self.priors)


def score_count(outcomes: AnyArray, priors: FloatArray | None) -> int:
    """One score serves two classes."""
    return int(outcomes.shape[1]) if priors is None else len(priors) if len(priors) > 2 else 1


def boosted_trees(fold: Fold) -> Trees:
    """Trees that grow until they stop improving on the rows held out. Scores count from the mean, or the priors."""
    picked = np.arange(fold.features.shape[1])
    if len(picked) > _MANY_FEATURES:
        pilots = _boosters(fold, _STYLES[0] | {"learning_rate": 0.25, "feature_fraction_bynode": 1.0}, _PILOT_ROUNDS)
        gains = np.sum([each.feature_importance("gain") for each in pilots], axis=0)
        picked = np.sort(np.argsort(-gains, kind="stable")[:_PICKED_FEATURES])
        fold = fold._replace(features=fold.features[:, picked], coded=np.flatnonzero(np.isin(picked, fold.coded)))
    rounds = min(_MOST_ROUNDS, _MOST_TREES // fold.outputs, _MOST_ROW_ROUNDS // (len(fold.features) * fold.outputs))
    boosters = _boosters(fold, _STYLES[fold.number % len(_STYLES)], rounds)
    trees = read_trees([each.model_to_string() for each in boosters], fold.outputs)
    return Trees.of(*trees._replace(splits=picked[trees.splits]))


def _boosters(fold: Fold, style: dict[str, Any], rounds: int) -> "list[lightgbm.Booster]":
    """One for all classes, or one for each output."""
    import lightgbm

    settings, start, outputs = _FIXED | style | {"seed": fold.seed + fold.number}, np.zeros(1), fold.outputs
    if fold.priors is not None and outputs == 1:
        start, settings["objective"] = np.diff(np.log(fold.priors)), "binary"
    elif fold.priors is not None:
        start, settings["objective"], settings["num_class"] = np.log(fold.priors), "multiclass", outputs
    # On few rows, most time goes into trying thresholds, and the rows cannot tell fine ones apart.
    settings["max_bin"] = int(np.clip(len(fold.features) // 16, 63, 255))
    # More rows bear larger trees and longer steps, and more outputs must do with fewer rounds.
    growth = max(1.0, len(fold.features) / 8000) ** 0.5
    settings["num_leaves"] = round(style["num_leaves"] * growth)
    settings["learning_rate"] = min(0.25, style["learning_rate"] * growth**0.7 * outputs**0.3)

    def rows(chosen: BoolArray, outcomes: AnyArray, reference: lightgbm.Dataset | None = None) -> lightgbm.Dataset:
        starts = np.tile(start, (int(chosen.sum()), 1)).squeeze(1 if len(start) == 1 else ())
        given = {"weight": fold.weights[chosen], "init_score": starts, "categorical_feature": fold.coded.tolist()}
        return lightgbm.Dataset(fold.features[chosen], outcomes[chosen], reference, params=settings, **given)

    boosters = []
    for outcomes in fold.outcomes.T if fold.priors is None else [fold.outcomes]:
        training = rows(~fold.held, outcomes)
        stopping = lightgbm.early_stopping(_PATIENCE if outputs == 1 else _PATIENCE // 2, verbose=False)
        checks = [rows(fold.held, outcomes, training)]
        boosters.append(
            lightgbm.train(settings, training, rounds, checks, callbacks=[stopping], keep_training_booster=True)
        )
    return boosters


def read_trees(texts: list[str], outputs: int) -> Trees:
    """From LightGBM's model files: one whose trees serve the outputs in turn, or one for each output.

    There, each tree numbers its splits from 0 and its leaves from -1 down. Here all splits precede all leaves.
    """

    def field(name: str, dtype: type, text: str = "\n".join(texts)) -> AnyArray:
        return np.array(" ".join(re.findall(f"\n{name}=(.*)", text)).split(), dtype=dtype)

    leaves = field("num_leaves", int)
    splits, first_split = leaves - 1, np.cumsum(leaves - 1) - (leaves - 1)
    first_leaf, ends = splits.sum() + np.cumsum(leaves) - leaves, splits.sum() + np.arange(leaves.sum())
    below = np.column_stack([field("left_child", int), field("right_child", int)])
    below = np.where(
        below >= 0, first_split.repeat(splits)[:, None] + below, first_leaf.repeat(splits)[:, None] + ~below
    )
    is_coded = field("decision_type", int) % 2 == 1
    # Features are float32, so the largest float32 that is not above a threshold divides them alike.
    exact = np.where(is_coded, 0.5, field("threshold", float))
    rounded = exact.astype(np.float32)
    thresholds = np.where(rounded > exact, np.nextafter(rounded, np.float32(-np.inf)), rounded)
    sizes = [len(field("num_leaves", int, text)) for text in texts]
    return Trees.of(
        np.where(splits > 0, first_split, first_leaf),
        np.arange(len(leaves)) % outputs if len(texts) == 1 else np.arange(outputs).repeat(sizes),
        np.pad(field("split_feature", int), (0, len(ends))),
        np.pad(np.where(is_coded, MOST_CODES * (np.cumsum(is_coded) - 1), -1), (0, len(ends)), constant_values=-1),
        np.pad(thresholds, (0, len(ends))),
        np.vstack([below, np.column_stack([ends, ends])]),
        np.concatenate([field("internal_value", float), field("leaf_value", float)]),
        (~field("cat_threshold", np.int64)[:, None] >> np.arange(MOST_CODES) & 1).ravel(),
    )
