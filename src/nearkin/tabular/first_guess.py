"""A table model's first guess at a row's target, as plain arrays. The comparables then correct this guess.

The rows are dealt into folds, and a model is fitted without each fold: a sum of boosted trees and an RBF network.
A query's guess is the mean of all these models, and a row that is left out takes the one model that never saw it.
``stacking.py`` does the fitting.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from nearkin._arrays import AnyArray, FloatArray, IntArray, State
from nearkin.base.fitted import from_state, to_state
from nearkin.search.threads import blocks, run

# This many rows' inputs stay in the CPU's cache while all the trees pass over them.
_ROWS_PER_TASK = 256
_ROWS_COUNTED_AT_ONCE = 8192
_LARGEST_LOG = 50.0  # Scores on the log scale are clipped to this size, so that exp cannot overflow.
_CODE_BITS = 24  # The key of a pair of levels gives each level's code this many bits.
_LINK_KEYS = ("name", "centre", "unit")
_TREND_KEYS = ("attribute", "feature", "dates", "values", "slopes", "growth", "recent_change")
_INPUT_KEYS = (
    "quantities",
    "contrasts",
    "contrast_factors",
    "indicated",
    "indicated_codes",
    "pairs",
    "keys",
    "counts",
    "statistics",
    "kept_statistics",
)
_TREE_TYPES = {
    "roots": np.uint32,
    "outputs": np.int64,
    "splits": np.uint32,
    "thresholds": np.float32,
    "children": np.uint32,
    "values": np.float32,
}
_NETWORK_TYPES = {
    "chosen": np.int64,
    "projection": np.float32,
    "centres": np.float32,
    "coefficients": np.float64,
    "slopes": np.float64,
}
# A unit of the network is the multiquadric sqrt(distance² + this), where the rows lie about 1 from their mean.
MULTIQUADRIC_FLOOR = 0.01
YEAR = 364 * 86400.0  # A year of whole weeks keeps the weekday too.


class Link(NamedTuple):
    """How scores stand for targets, as in a generalised linear model. The ``name`` is "identity", "log" or "logit".

    Learners work on *outcomes*: (target - centre) / unit for numbers, and indicators for classes. Two classes have one
    outcome and one score, which are about the second.
    """

    name: str
    centre: FloatArray
    unit: FloatArray

    def inverse(self, scores: FloatArray) -> FloatArray:
        """The outcomes that these scores expect."""
        if self.name == "identity":
            return scores
        if self.name == "log":
            return np.exp(np.clip(scores, -_LARGEST_LOG, _LARGEST_LOG))
        return special.expit(scores) if scores.shape[1] == 1 else special.softmax(scores, axis=1)

    def losses(self, outcomes: FloatArray, scores: FloatArray) -> FloatArray:
        """Each row's negative log-likelihood, up to a constant. Its gradient is ``inverse(scores) - outcomes``."""
        if self.name == "identity":
            losses = (scores - outcomes) ** 2 / 2
        elif self.name == "log":
            losses = self.inverse(scores) - outcomes * scores
        elif scores.shape[1] == 1:
            losses = np.logaddexp(0, scores) - outcomes * scores
        else:
            losses = -outcomes * special.log_softmax(scores, axis=1)
        return losses.sum(axis=1)

    def expected(self, scores: FloatArray) -> FloatArray:
        """The expected targets in their own unit, or the probability of every class."""
        if self.name != "logit":
            return self.centre + self.unit * self.inverse(scores)
        return special.expit(np.hstack([-scores, scores])) if scores.shape[1] == 1 else self.inverse(scores)


class Trend(NamedTuple):
    """The drift of the scores with the dates of one ``attribute``, which trees cannot carry beyond their rows.

    ``dates`` run evenly from the first stored date to the last, in seconds, and ``values`` are the date's ``feature``
    at each. Over that span the scores change by ``slopes``, which on the log scale is compound growth. An amount may
    instead rise along a line, by the share ``growth`` of its last level.

    ``recent_change`` is how far the last weeks lay above the same weeks of the year before, apart from the drift.
    """

    attribute: int
    feature: int
    dates: FloatArray
    values: FloatArray
    slopes: FloatArray
    growth: float
    recent_change: FloatArray

    @property
    def has_seasons(self) -> bool:
        return bool(self.dates[-1] - self.dates[0] > 1.2 * YEAR)

    def elapsed(self, seconds: FloatArray) -> FloatArray:
        """Dates as a column that is -1 up to the first date and 0 at the last. A missing date lies halfway."""
        elapsed = np.maximum((seconds - self.dates[-1]) / (self.dates[-1] - self.dates[0]), -1)
        return np.nan_to_num(elapsed, nan=-0.5)[:, None]

    def scores(self, seconds: FloatArray) -> FloatArray:
        elapsed = self.elapsed(seconds)
        # A future date is scored as the same day of the last stored year. Just after the last date, that day is a year
        # old and lacks all of the recent change. A year later, it is the last date itself and lacks none.
        years_ahead = (seconds - self.dates[-1]) / YEAR
        missed = np.where((years_ahead > 0) & (years_ahead < 1), 1 - years_ahead, 0.0)
        return self.slopes * elapsed + np.log1p(self.growth * elapsed) + self.recent_change * missed[:, None]

    def within_stored_dates(self, features: AnyArray, seconds: FloatArray) -> AnyArray:
        """The features, in which a stored date stands in for each later one.

        That is the last date or, if there are seasons, the same day of the last year. The learners have seen the last
        date in only one season, and may have taken that season's effect for the date's.
        """
        later = np.flatnonzero(seconds > self.dates[-1])
        stand_ins = seconds[later]
        if self.has_seasons:
            stand_ins = self.dates[-1] - (self.dates[-1] - stand_ins) % YEAR
        features = features.copy()
        features[later, self.feature] = np.interp(stand_ins, self.dates, self.values)
        return features


class Inputs(NamedTuple):
    """Turns features, in which a category is a code, into the numbers that the trees and the network take.

    There are four kinds of input, in this order:

    1. The ``quantities`` as they are.
    2. ``contrasts``: the gap between two quantities that nearly agree, which trees could not see in either alone.
    3. An indicator for each common level, which is a code of an ``indicated`` feature.
    4. Target statistics for ``pairs`` of categories, where a single category is paired with itself. ``keys`` lists the
       pairs of levels that have any. For each fold and key, ``statistics`` holds the mean outcomes and the count of the
       rows outside the fold. A last entry of zeros stands for every other pair of levels.

    ``counts`` has the number of stored rows with each key. A key without any is unknown, and a saved model omits it,
    because its statistics could give a removed row away.
    """

    quantities: IntArray
    contrasts: IntArray
    contrast_factors: AnyArray
    indicated: IntArray
    indicated_codes: IntArray
    pairs: IntArray
    keys: IntArray
    counts: IntArray
    statistics: AnyArray
    kept_statistics: IntArray

    @property
    def width(self) -> int:
        return len(self.quantities) + len(self.contrasts) + len(self.indicated) + len(self.kept_statistics)

    @property
    def has_pairs(self) -> bool:
        """Whether any category is paired with another, and not only with itself."""
        return bool((self.pairs[:, 0] != self.pairs[:, 1]).any())

    def sources(self) -> IntArray:
        """The two features that each input comes from, which for most inputs are the same."""
        of_statistics = self.pairs[self.kept_statistics // self.statistics.shape[2]]
        quantities, indicated = (each[:, None].repeat(2, axis=1) for each in (self.quantities, self.indicated))
        return np.vstack([quantities, self.contrasts, indicated, of_statistics])

    def keys_of(self, features: AnyArray) -> IntArray:
        """The key of each row's levels in each pair, of shape (rows, pairs)."""
        first, second = (features[:, side].astype(np.int64) for side in self.pairs.T)
        return (np.arange(len(self.pairs)) << 2 * _CODE_BITS) | (first << _CODE_BITS) | second

    def places(self, features: AnyArray) -> IntArray:
        """The position of each of those keys among the statistics."""
        places = self._listed_places(features)
        return np.where(self.counts[places] > 0, places, len(self.keys))

    def counted(self, features: AnyArray, sign: int) -> Self:
        """The inputs once rows with these features have been stored (+1) or removed (-1)."""
        counts = self.counts.copy()
        for span in blocks(len(features), _ROWS_COUNTED_AT_ONCE):
            np.add.at(counts, self._listed_places(features[span]), sign)
        return self._replace(counts=counts)

    def without_statistics(self, features: AnyArray) -> AnyArray:
        """The inputs that all folds share, with room for the statistics."""
        contrasts = (features[:, self.contrasts] * self.contrast_factors).sum(axis=2)
        indicators = features[:, self.indicated] == self.indicated_codes
        room = np.empty((len(features), len(self.kept_statistics)), np.float32)
        inputs = np.empty((len(features), self.width), np.float32)
        return np.concatenate([features[:, self.quantities], contrasts, indicators, room], axis=1, out=inputs)

    def fill(self, inputs: AnyArray, statistics: AnyArray) -> None:
        """Write statistics of shape (rows, pairs, statistics) into their place among the inputs."""
        if len(self.kept_statistics):
            inputs[:, -len(self.kept_statistics) :] = statistics.reshape(len(inputs), -1)[:, self.kept_statistics]

    def export(self) -> dict[str, Any]:
        is_kept = np.append(self.counts[:-1] > 0, True)
        kept = self._replace(
            keys=self.keys[is_kept[:-1]], counts=self.counts[is_kept], statistics=self.statistics[:, is_kept]
        )
        return to_state(kept, _INPUT_KEYS)

    def _listed_places(self, features: AnyArray) -> IntArray:
        keys = self.keys_of(features)
        places = np.searchsorted(self.keys, keys)
        if len(self.keys):
            places[self.keys.take(places, mode="clip") != keys] = len(self.keys)
        return places


class Trees(NamedTuple):
    """A sum of decision trees. Tree t starts at node ``roots[t]``, and adds the value of a leaf to ``outputs[t]``.

    A row goes on to a node's second child if its input ``splits[node]`` is above the node's threshold, and otherwise
    to the first. A tree's nodes lie together, children before their parents, and a leaf is its own child.
    """

    roots: AnyArray
    outputs: IntArray
    splits: AnyArray
    thresholds: AnyArray
    children: AnyArray
    values: AnyArray

    @classmethod
    def of(cls, *arrays: Any) -> Self:
        types = _TREE_TYPES.values()
        return cls(*(np.array(each, dtype, order="C") for each, dtype in zip(arrays, types, strict=True)))

    @classmethod
    def sum_of(cls, terms: list[Self]) -> Self:
        shifted, nodes = [], 0
        for trees in terms:
            shifted.append(trees._replace(roots=trees.roots + nodes, children=trees.children + nodes))
            nodes += len(trees.values)
        return cls.of(*map(np.concatenate, zip(*shifted, strict=True)))

    def times(self, factor: float) -> Self:
        return self._replace(values=(self.values * factor).astype(np.float32))

    def reading(self, inputs: IntArray) -> Self:
        """The same trees for a wider table, in which their inputs lie at these positions."""
        return self._replace(splits=inputs[self.splits].astype(np.uint32))

    def used_inputs(self) -> AnyArray:
        return self.splits[self.children[:, 0] != np.arange(len(self.splits))]

    def add_scores(self, inputs: AnyArray, scores: FloatArray) -> None:
        from nearkin._compiled.tables import add_tree_scores

        nodes = np.empty(_ROWS_PER_TASK, np.uint32)
        for span in blocks(len(inputs), _ROWS_PER_TASK):
            add_tree_scores(np.ascontiguousarray(inputs[span].T), *self, nodes, scores[span])

    def export(self) -> dict[str, Any]:
        return dict(zip(_TREE_TYPES, self, strict=True))

    @classmethod
    def restore(cls, state: State, inputs: int, outputs: int) -> Self:
        """Compiled code checks no bounds, so every index is checked here."""
        trees = cls.of(*(state[name] for name in _TREE_TYPES))
        nodes, roots = np.arange(trees.values.size), trees.roots.size
        shapes = [(roots,), (roots,), nodes.shape, nodes.shape, (len(nodes), 2), nodes.shape]
        limits = (
            (trees.roots, len(nodes)),
            (trees.outputs, outputs),
            (trees.splits, inputs),
            (trees.children, len(nodes)),
        )
        if [each.shape for each in trees] != shapes or not all(_is_below(each, end) for each, end in limits):
            raise ValueError("The trees do not match the columns.")
        is_leaf = (trees.children == nodes[:, None]).all(axis=1)
        if not ((is_leaf | (trees.children.max(axis=1) < nodes)).all() and np.isfinite(trees.values).all()):
            raise ValueError("The trees do not match their own nodes.")
        return trees


class Network(NamedTuple):
    """An RBF network with a linear term, on the ``chosen`` inputs. The ``projection`` is its learned metric.

    ``centres`` has a row for each axis of the projection. ``coefficients`` and ``slopes`` have one for each output.
    """

    chosen: IntArray
    projection: AnyArray
    centres: AnyArray
    coefficients: FloatArray
    slopes: FloatArray

    @classmethod
    def of(cls, *arrays: Any) -> Self:
        types = _NETWORK_TYPES.values()
        return cls(*(np.array(each, dtype, order="C") for each, dtype in zip(arrays, types, strict=True)))

    def times(self, factor: float) -> Self:
        return self._replace(coefficients=self.coefficients * factor, slopes=self.slopes * factor)

    def reading(self, inputs: IntArray) -> Self:
        """The same network for a wider table, in which its inputs lie at these positions."""
        return self._replace(chosen=inputs[self.chosen])

    def used_inputs(self) -> AnyArray:
        return self.chosen

    def add_scores(self, inputs: AnyArray, scores: FloatArray) -> None:
        from nearkin._compiled.tables import add_network_scores

        point, units = (np.empty(length, np.float32) for length in self.centres.shape)
        radial = self.chosen, self.projection, self.centres, MULTIQUADRIC_FLOOR, self.coefficients
        add_network_scores(inputs, *radial, self.slopes, point, units, scores)

    def export(self) -> dict[str, Any]:
        return dict(zip(_NETWORK_TYPES, self, strict=True))

    @classmethod
    def restore(cls, state: State, inputs: int, outputs: int) -> Self:
        """Compiled code checks no bounds, so every shape is checked here."""
        network = cls.of(*(state[name] for name in _NETWORK_TYPES))
        chosen, (axes, centres) = network.chosen.size, network.centres.shape
        shapes = [(chosen,), (chosen, axes), (axes, centres), (outputs, centres), (outputs, chosen)]
        if [each.shape for each in network] != shapes or axes % 4 or not _is_below(network.chosen, inputs):
            raise ValueError("The network does not match the columns.")
        return network


class FoldModel(NamedTuple):
    """What was learned without one fold. The scores are the sum of the ``intercepts`` and the ``terms``."""

    intercepts: FloatArray
    terms: tuple[Trees | Network, ...]

    def reading(self, inputs: IntArray) -> Self:
        return self._replace(terms=tuple(term.reading(inputs) for term in self.terms))

    def scores(self, inputs: AnyArray) -> FloatArray:
        scores = np.empty((len(inputs), len(self.intercepts)))
        scores[:] = self.intercepts
        for term in self.terms:
            term.add_scores(inputs, scores)
        return scores

    def export(self) -> dict[str, Any]:
        terms = [{"kind": "trees" if isinstance(each, Trees) else "network", **each.export()} for each in self.terms]
        return {"intercepts": self.intercepts, "terms": terms}

    @classmethod
    def restore(cls, state: State, inputs: int) -> Self:
        intercepts = np.array(state["intercepts"], np.float64)
        kinds: dict[str, type[Trees | Network]] = {"trees": Trees, "network": Network}
        terms = tuple(kinds[each["kind"]].restore(each, inputs, len(intercepts)) for each in state["terms"])
        return cls(intercepts, terms)


@dataclass(frozen=True, eq=False)
class FirstGuess:
    """A model for each fold, with what they share."""

    link: Link
    inputs: Inputs
    models: tuple[FoldModel, ...]
    trend: Trend | None

    @property
    def outputs(self) -> int:
        return len(self.models[0].intercepts)

    def scores(self, features: AnyArray, seconds: FloatArray | None, n_jobs: int | None) -> AnyArray:
        """Every model's scores as float32, of shape (rows, folds, outputs). ``seconds`` are the trend's dates."""
        scores = np.empty((len(features), len(self.models), self.outputs), np.float32)

        def score(span: slice) -> None:
            rows = features[span]
            drift: FloatArray | float = 0.0
            if self.trend is not None and seconds is not None:
                rows = self.trend.within_stored_dates(rows, seconds[span])
                drift = self.trend.scores(seconds[span])
            inputs, places = self.inputs.without_statistics(rows), self.inputs.places(rows)
            for fold, model in enumerate(self.models):
                self.inputs.fill(inputs, self.inputs.statistics[fold, places])
                scores[span, fold] = model.scores(inputs) + drift

        run(score, blocks(len(features), _ROWS_PER_TASK), n_jobs)
        return scores

    def of_fold(self, fold: int) -> Self:
        """Only the model that never saw this fold. Queries and rows added later have the fold -1, and keep all."""
        if fold < 0 or len(self.models) == 1:
            return self
        inputs = self.inputs._replace(statistics=self.inputs.statistics[fold : fold + 1])
        return replace(self, inputs=inputs, models=(self.models[fold],))

    def recounted(self, features: AnyArray) -> Self:
        """The guess for a store of just these rows, of which it may have learned from only a sample."""
        empty = self.inputs._replace(counts=np.zeros_like(self.inputs.counts))
        return replace(self, inputs=empty.counted(features, +1))

    def used_features(self) -> IntArray:
        """The features that any model reads."""
        inputs = [term.used_inputs() for model in self.models for term in model.terms]
        used = self.inputs.sources()[np.concatenate([np.empty(0, np.int64), *inputs])]
        return np.unique(used if self.trend is None else np.append(used, self.trend.feature))

    def export(self) -> dict[str, Any]:
        return {
            "link": to_state(self.link, _LINK_KEYS),
            "inputs": self.inputs.export(),
            "models": [model.export() for model in self.models],
            "trend": None if self.trend is None else to_state(self.trend, _TREND_KEYS),
        }

    @classmethod
    def restore(cls, state: State) -> Self:
        link = from_state(Link, state["link"], _LINK_KEYS)
        inputs = from_state(Inputs, state["inputs"], _INPUT_KEYS)
        models = tuple(FoldModel.restore(each, inputs.width) for each in state["models"])
        places = len(inputs.keys) + 1
        is_shaped = inputs.counts.shape == (places,) and inputs.statistics.shape[:2] == (len(models), places)
        if link.name not in ("identity", "log", "logit") or not is_shaped:
            raise ValueError("The parts of the first guess do not match each other.")
        trend = None if state["trend"] is None else from_state(Trend, state["trend"], _TREND_KEYS)
        return cls(link, inputs, models, trend)


def _is_below(positions: AnyArray, end: int) -> bool:
    return bool(((positions >= 0) & (positions < end)).all())
