"""A table model's answer: the first guess, corrected by how far the comparables lie from their own guesses.

With the guess g, a comparable is adjusted to ``target + g(query) - g(row)`` on the linear scale, and to
``target * g(query) / g(row)`` on the log scale. The prediction is the mean of those under the votes. For classes, the
guessed probabilities are tilted by the ratio of each class's vote to the vote that the guess expected.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import optimize, special

from nearkin._arrays import AnyArray, FloatArray, IntArray, Points, State
from nearkin.base.fitted import from_state, to_state
from nearkin.base.validation import check_choice, check_count
from nearkin.data.table import Table
from nearkin.encoding.vectors import Encoding
from nearkin.neighbors.combiners import estimate, estimate_each
from nearkin.neighbors.conformal import ROWS_NEEDED, Evidence
from nearkin.neighbors.vote import WEIGHTINGS, VoteWeights, Weighting
from nearkin.search.neighborhoods import Neighborhoods
from nearkin.store.labels import ClassWeight, Labels
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store
from nearkin.store.voters import Voters
from nearkin.tabular.first_guess import FirstGuess

_CALIBRATION_KEYS = ("sharpness", "trust", "smoothing")
_LEAST_PROBABILITY = 1e-6
# A row with a wild target, or a class of weight 0, keeps this weight, so that it answers where no other may.
_LEAST_WEIGHT = 1e-12
# A vote begins to overrule the guess once the G-test of its departure from the expected vote is above this.
_SURPRISE = 12.0
_RARE_SHARE = 0.005  # In that test, no class is expected to be much rarer than this.
# These are Gaussian priors on a calibration's sharpness, trust and log smoothing: a row of means, then of precisions.
_PRIOR_AFTER_GUESS = np.array([[1.0, 0.2, np.log(0.02)], [200.0, 25.0, 0.5]])
_PRIOR_OF_PLAIN_VOTE = np.array([[0.0, 1.0, np.log(0.02)], [8.0, 8.0, 0.2]])


class Queries(NamedTuple):
    """Encoded queries, with the guess's scores. A stored row that is left out has its fold, and others have -1."""

    points: Points
    scores: FloatArray
    folds: IntArray
    exposure: FloatArray

    def take(self, queries: slice | AnyArray) -> Self:
        return type(self)(self.points[queries], self.scores[queries], self.folds[queries], self.exposure[queries])


class Tally(NamedTuple):
    """What each query's comparables say: their mean target or their votes by class, and what the guess expected.

    ``sizes`` is the number of equal votes that would be as steady as theirs.
    """

    observed: FloatArray
    expected: FloatArray
    sizes: FloatArray


class ClassEvidence(NamedTuple):
    """What probabilities are made from, with a column for each class that has rows and is known to the guess.

    ``surprise`` rises from 0 to 1 as the votes depart from the expected ones by more than chance. Without a first
    guess, the classes' frequencies stand in for it, and the same is expected of every class.
    """

    log_guesses: FloatArray
    observed: FloatArray
    expected: FloatArray
    surprise: FloatArray


class Calibration(NamedTuple):
    """probability ∝ guess ** sharpness x ((observed + smoothing) / (expected + smoothing)) ** trust"""

    sharpness: float = 0.0
    trust: float = 1.0
    smoothing: float = 0.02

    @classmethod
    def fit(cls, evidence: ClassEvidence, truths: IntArray, weights: FloatArray, is_adjusted: bool) -> Self:
        """The calibration under which the held-out rows' classes are likeliest, drawn gently towards a usual one."""
        rows, classes = evidence.observed.shape
        if classes < 2:
            return cls()
        # As in Platt scaling, a spotless record on n rows still leaves a doubt of about 1/n.
        doubt = 0.5 / (rows + 1)
        wanted = np.full((rows, classes), doubt / classes)
        wanted[np.arange(rows), truths] += 1 - doubt
        weights = weights[:, None] / weights.mean()
        usual, precisions = _PRIOR_AFTER_GUESS if is_adjusted else _PRIOR_OF_PLAIN_VOTE

        def loss_and_gradient(parameters: FloatArray) -> tuple[float, FloatArray]:
            sharpness, trust, smoothing = parameters[0], parameters[1], np.exp(parameters[2])
            log_probabilities = special.log_softmax(cls(sharpness, trust, smoothing).logits(evidence), axis=1)
            errors = weights * (np.exp(log_probabilities) - wanted)
            added = smoothing / classes
            observed, expected = evidence.observed + added, evidence.expected + added
            by_sharpness = errors * evidence.log_guesses
            by_trust = errors * (1 - evidence.surprise) * np.log(observed / expected)
            by_smoothing = errors * (trust + evidence.surprise * (1 - trust)) * added * (1 / observed - 1 / expected)
            loss = precisions @ (parameters - usual) ** 2 / 2 - (weights * wanted * log_probabilities).sum()
            return loss, precisions * (parameters - usual) + [by_sharpness.sum(), by_trust.sum(), by_smoothing.sum()]

        # The vote always keeps some say, so that adding and removing rows changes the answers.
        bounds = [(0.05, 5), (0.05, 20), (-10, 0)] if is_adjusted else [(-5, 5), (0.05, 20), (-10, 4)]
        best = optimize.minimize(loss_and_gradient, usual, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-6).x
        return cls(float(best[0]), float(best[1]), float(np.exp(best[2])))

    def logits(self, evidence: ClassEvidence) -> FloatArray:
        """A surprising vote, as after rows have been added or removed, is trusted in full."""
        added = self.smoothing / evidence.observed.shape[1]
        ratios = np.log((evidence.observed + added) / (evidence.expected + added))
        return self.sharpness * evidence.log_guesses + (self.trust + evidence.surprise * (1 - self.trust)) * ratios


@dataclass(frozen=True, eq=False)
class Predictor:
    """All that a table model has learned. Without a ``first_guess``, the comparables vote as they are.

    ``class_codes`` are the codes of the classes that the guess knows, or -1 for one that has gone from a saved model.
    ``importances`` says how much each column matters.

    Its store has these further columns:

    - "folds": the fold that each row was held out in, or -1 for a row that was added later.
    - "guesses": each row's scores from each fold's model.
    - "voted": the numbers whose means make a ``Tally``. These are a regressor's targets, then what the guess expects.
    - "is_wild": the rows whose targets were too far out to be believed, if there were any.
    """

    encoding: Encoding
    first_guess: FirstGuess | None
    k: int
    weights: str
    calibration: Calibration
    class_codes: IntArray
    importances: dict[str, float]
    has_wild_rows: bool
    class_weight: ClassWeight = None

    @property
    def is_adjusted(self) -> bool:
        """Whether comparables are adjusted for the ways in which their columns differ from the query's."""
        return self.first_guess is not None and self.first_guess.inputs.width > 0

    @property
    def target_scale(self) -> str:
        return "log" if self.first_guess is not None and self.first_guess.link.name == "log" else "linear"

    @property
    def weighting(self) -> Weighting:
        return Weighting(self.weights, self.k)

    @property
    def column_names(self) -> list[str]:
        """The further columns of its store."""
        names = ["folds"] if self.first_guess is None else ["folds", "guesses", "voted"]
        return [*names, "is_wild"] if self.has_wild_rows else names

    @functools.cached_property
    def attributes_by_importance(self) -> list[tuple[str, ...]]:
        """The columns that have a say in the answers, weightiest first. A latitude is paired with its longitude."""
        attributes = [self.encoding.codings[at].columns for at in self.encoding.used]
        return sorted(attributes, key=lambda names: -self.importances[names[0]])

    @property
    def columns_by_importance(self) -> list[str]:
        return [name for names in self.attributes_by_importance for name in names]

    def guess(self, table: Table, n_jobs: int | None) -> FloatArray:
        """A regressor's first guess, of shape (rows, outputs): in the target's unit, or as a logarithm."""
        assert self.first_guess is not None
        link = self.first_guess.link
        scores = _fold_mean(self.first_guess.scores(self.encoding.features(table), self._seconds(table), n_jobs))
        return scores + np.log(link.unit) if link.name == "log" else link.expected(scores)

    def encode(self, table: Table, exposure: FloatArray | None, folds: IntArray | None, n_jobs: int | None) -> Queries:
        """Queries from a clean table. Stored rows that are to be left out come with their ``folds``."""
        points, features = self.encoding.points_and_features(table, queries=True, folds=folds)
        folds = np.full(table.rows, -1) if folds is None else folds
        scores = np.empty((table.rows, 0 if self.first_guess is None else self.first_guess.outputs))
        if self.first_guess is not None:
            seconds = self._seconds(table)
            for fold, rows in _by_fold(folds):
                dates = None if seconds is None else seconds[rows]
                scores[rows] = _fold_mean(self.first_guess.of_fold(fold).scores(features[rows], dates, n_jobs))
        return Queries(points, scores, folds, np.ones(table.rows) if exposure is None else exposure)

    def further_columns(
        self, table: Table, features: AnyArray, columns: Mapping[str, AnyArray], n_jobs: int | None
    ) -> dict[str, AnyArray]:
        """The further columns of new rows, whose ``columns`` hold their targets and any exposure."""
        further: dict[str, AnyArray] = {"folds": np.full(table.rows, -1, np.int8)}
        if self.has_wild_rows:
            further["is_wild"] = np.zeros(table.rows, bool)
        if self.first_guess is not None:
            further["guesses"] = self.first_guess.scores(features, self._seconds(table), n_jobs)
            further["voted"] = self._voted(columns, _fold_mean(further["guesses"]))
        return further

    def counted(self, table: Table, sign: int) -> Self:
        """The predictor once these rows have been stored (+1) or removed (-1)."""
        encoding, guess = self.encoding.counted(table, sign), self.first_guess
        if guess is not None and len(guess.inputs.keys):
            # The rows' levels are sure to be known only while the rows are stored.
            features = (encoding if sign > 0 else self.encoding).features(table)
            guess = replace(guess, inputs=guess.inputs.counted(features, sign))
        return replace(self, encoding=encoding, first_guess=guess)

    def estimates(self, asked: Lookup, queries: Queries) -> FloatArray:
        """Predictions or probabilities. ``asked`` holds the same queries, with the store that is to answer them."""
        parts = [
            (positions, estimate(part, _Tallying(self, asked.store), self.weighting))
            for positions, part in self._fold_lookups(asked, queries)
        ]
        return self.conclude(asked.store, queries, _joined(parts))

    def evidence(self, asked: Lookup, queries: Queries) -> Evidence:
        """The estimates, with what their neighbours tell of their errors."""
        estimates = self.estimates(asked, queries)
        waves = replace(asked, k=ROWS_NEEDED, ties=True).voters()
        return Evidence.joined(Evidence.of(voters, estimates[span]) for span, voters in waves)

    def tallies(self, asked: Lookup, queries: Queries, weightings: Sequence[Weighting]) -> list[Tally]:
        """What the comparables say under each of several weightings, from one search."""
        parts = [
            (positions, list(estimate_each(part, _Tallying(self, asked.store), weightings)))
            for positions, part in self._fold_lookups(asked, queries)
        ]
        return [_joined([(positions, tallies[at]) for positions, tallies in parts]) for at in range(len(weightings))]

    def conclude(self, store: Store, queries: Queries, tally: Tally) -> FloatArray:
        """Predictions or probabilities, from what the comparables say."""
        if store.labels:
            return self._probabilities(store.labels[0], queries, tally)
        observed, exposure = tally.observed, queries.exposure[:, None]
        if self.first_guess is None:
            predictions = observed
        elif self.target_scale == "log":
            predictions = self.first_guess.link.expected(queries.scores) * (observed / tally.expected)
        else:
            predictions = observed + (self.first_guess.link.expected(queries.scores) - tally.expected)
            # An amount cannot fall below zero. It is also zero if every comparable is, as any weighted sum would be.
            is_nothing = (predictions < 0) | (observed == 0)
            if is_nothing.any():
                predictions[is_nothing & _has_no_negative(store)] = 0
        return (predictions * exposure).reshape(-1, *store.target_shape)

    def voters(self, store: Store, queries: Queries, found: Neighborhoods) -> Voters:
        """These lists of rows, each with the weight and the numbers that it votes with for its query."""
        names = ["targets", "weights", "exposure", "guesses", "is_wild"]
        columns = {name: store.take(name, found.rows) for name in names if name in store.segments[0].columns}
        if self.first_guess is not None:
            columns["voted"] = self._voted(columns, _of_folds(columns["guesses"], queries.folds[found.queries]))
        columns |= self._voting_columns(columns, -1)
        return Voters(found, np.ones(len(found.rows), np.int64), columns["weights"], columns["targets"])

    def tally(self, store: Store, vote_weights: VoteWeights) -> Tally:
        voters, count = vote_weights.voters, len(vote_weights.voters.found)
        none = np.empty((count, 0))
        if not store.labels:
            means = vote_weights.means().reshape(count, -1)
            observed, expected = (means, none) if self.first_guess is None else np.hsplit(means, 2)
            return Tally(observed, expected, none)
        by_class = replace(vote_weights, voters=voters._replace(targets=store.classes_of(voters.found.rows)))
        observed = by_class.probabilities(store.labels[0].sizes)
        if self.first_guess is None:
            return Tally(observed, none, none)
        squares = np.bincount(voters.found.queries, vote_weights.influence() ** 2 / voters.counts, count)
        return Tally(observed, vote_weights.means(), 1 / squares[:, None])

    def class_evidence(self, labels: Labels, queries: Queries, tally: Tally) -> tuple[IntArray, ClassEvidence]:
        """The positions of the classes that have rows and are known to the guess, and the evidence for them."""
        if self.first_guess is None:
            classes: IntArray = np.flatnonzero(labels.sizes)
            counts = labels.sizes[classes] + 1
            frequencies = counts / counts.sum()
            return classes, ClassEvidence(np.log(frequencies), tally.observed[:, classes], np.ones(1), np.zeros(1))
        outputs = np.flatnonzero((self.class_codes >= 0) & (labels.counts[self.class_codes] > 0))
        classes = labels.class_of_code[self.class_codes[outputs]]
        guesses = self.first_guess.link.expected(queries.scores)[:, outputs]
        observed, expected = _proportions(tally.observed[:, classes]), _proportions(tally.expected[:, outputs])
        log_ratios = np.log((observed + _RARE_SHARE) / (expected + _RARE_SHARE))
        statistics = 2 * tally.sizes * (observed * log_ratios).sum(axis=1, keepdims=True)
        threshold = _SURPRISE + max(0, len(classes) - 2)
        surprise = 1 - threshold / np.maximum(statistics, threshold)
        return classes, ClassEvidence(np.log(guesses + 1e-300), observed, expected, surprise)

    def export(self, labels: tuple[Labels, ...]) -> dict[str, Any]:
        """The state, with the classes numbered as a file numbers them."""
        classes = self.class_codes
        if labels:
            classes = np.where(classes >= 0, labels[0].class_of_code[classes], -1)
        return {
            "encoding": self.encoding.export(),
            "first_guess": None if self.first_guess is None else self.first_guess.export(),
            "k": self.k,
            "weights": self.weights,
            "calibration": to_state(self.calibration, _CALIBRATION_KEYS),
            "classes": classes,
            "importances": self.importances,
            "has_wild_rows": self.has_wild_rows,
            "class_weight": self.class_weight,
        }

    @classmethod
    def restore(cls, state: State, labels: tuple[Labels, ...]) -> Self:
        class_codes = np.array(state["classes"], np.int64)
        if labels and not (class_codes < len(labels[0].values)).all():
            raise ValueError("The first guess does not match the classes.")
        encoding = Encoding.restore(state["encoding"])
        return cls(
            encoding,
            None if state["first_guess"] is None else FirstGuess.restore(state["first_guess"]),
            check_count("n_neighbors", state["k"]),
            check_choice("weights", state["weights"], WEIGHTINGS),
            from_state(Calibration, state["calibration"], _CALIBRATION_KEYS),
            class_codes,
            dict(state["importances"] or encoding.column_weights()),
            bool(state["has_wild_rows"]),
            state["class_weight"],
        )

    def _seconds(self, table: Table) -> FloatArray | None:
        """The rows' dates, if the guess has a trend."""
        if self.first_guess is None or self.first_guess.trend is None:
            return None
        return table.columns[self.encoding.codings[self.first_guess.trend.attribute].columns[0]].seconds()

    def _voted(self, columns: Mapping[str, AnyArray], scores: FloatArray) -> FloatArray:
        """The numbers that the vote averages: guessed probabilities, or the targets and then the guessed targets."""
        assert self.first_guess is not None
        expected = self.first_guess.link.expected(scores)
        if self.first_guess.link.name == "logit":
            return expected
        if "exposure" in columns:
            expected = expected * columns["exposure"][:, None]
        return np.column_stack([columns["targets"], expected])

    def _voting_columns(self, columns: Mapping[str, AnyArray], fold: int) -> dict[str, AnyArray]:
        """The targets and weights that take the place of the rows' own when they answer one fold's queries."""
        voting = {}
        if self.first_guess is not None and fold >= 0:
            voting["targets"] = self._voted(columns, _of_folds(columns["guesses"], np.array(fold)))
        elif self.first_guess is not None:
            voting["targets"] = columns["voted"]
        if self.has_wild_rows:
            voting["weights"] = columns["weights"] * np.where(columns["is_wild"], _LEAST_WEIGHT, 1.0)
        return voting

    def _fold_lookups(self, asked: Lookup, queries: Queries) -> Iterator[tuple[IntArray, Lookup]]:
        """The positions of each fold's queries, and a lookup in which that fold's model also scores the stored rows."""
        folds = queries.folds if self.first_guess is not None else np.full(len(asked), -1)
        for fold, positions in _by_fold(folds):
            part = asked if len(positions) == len(asked) else asked.part(positions)
            yield positions, replace(part, store=self._voting_store(asked.store, fold, asked.n_jobs))

    def _voting_store(self, store: Store, fold: int, n_jobs: int | None) -> Store:
        if self.first_guess is None and not self.has_wild_rows:
            return store
        return store.cached(
            ("voting", fold), lambda: store.revalued(lambda columns: self._voting_columns(columns, fold), n_jobs)
        )

    def _probabilities(self, labels: Labels, queries: Queries, tally: Tally) -> FloatArray:
        """A class that is newer than the guess keeps its share of the vote, and the others divide the rest."""
        classes, evidence = self.class_evidence(labels, queries, tally)
        probabilities = tally.observed.copy()
        if len(classes):
            rest = probabilities[:, classes].sum(axis=1, keepdims=True)
            probabilities[:, classes] = rest * special.softmax(self.calibration.logits(evidence), axis=1)
        has_rows = labels.sizes > 0
        probabilities = probabilities * (1 - _LEAST_PROBABILITY) + _LEAST_PROBABILITY * has_rows / has_rows.sum()
        if self.class_weight is None:
            return probabilities
        factors = labels.weights(self.class_weight)
        return _proportions(probabilities * np.maximum(factors / (factors.max() or 1.0), _LEAST_WEIGHT))


@dataclass(frozen=True)
class _Tallying:
    """The combiner that gives ``estimate`` a ``Tally`` for each wave. ``store`` has the rows' own targets."""

    predictor: Predictor
    store: Store

    def cells(self, store: Store) -> int:
        voted = int(np.prod(store.target_shape))
        return len(store.labels[0].sizes) + voted * self.predictor.k if store.labels else voted

    def estimates(self, asked: Lookup, voters: Voters | None, weighting: Weighting) -> list[FloatArray]:
        assert voters is not None
        return list(self.predictor.tally(self.store, weighting.vote_weights(voters)))


def _by_fold(folds: IntArray) -> list[tuple[int, IntArray]]:
    """Each fold that occurs, with its positions."""
    return [(fold, np.flatnonzero(folds == fold)) for fold in np.unique(folds).tolist()]


def _joined(parts: list[tuple[IntArray, list[FloatArray]]]) -> Tally:
    """The tallies of several folds' queries, in the order of the queries."""
    if len(parts) == 1:
        return Tally(*parts[0][1])
    order = np.argsort(np.concatenate([positions for positions, _ in parts]))
    return Tally(*(np.concatenate(arrays)[order] for arrays in zip(*(tally for _, tally in parts), strict=True)))


def _fold_mean(scores: AnyArray) -> FloatArray:
    """The mean over the folds, summed in one order whatever the batch."""
    return sum(scores[:, fold].astype(np.float64) for fold in range(scores.shape[1])) / scores.shape[1]


def _of_folds(scores: AnyArray, folds: IntArray) -> FloatArray:
    """Each row's scores from the model of its fold, or from all the models where that is -1."""
    if (folds < 0).all() or scores.shape[1] == 1:
        return _fold_mean(scores)
    own = scores[np.arange(len(scores)), folds].astype(np.float64)
    return own if (folds >= 0).all() else np.where(folds[:, None] >= 0, own, _fold_mean(scores))


def _proportions(amounts: FloatArray) -> FloatArray:
    return amounts / np.maximum(amounts.sum(axis=1, keepdims=True), 1e-300)


def _has_no_negative(store: Store) -> AnyArray:
    """For each output, whether no stored target is negative."""
    return store.cached("no negative target", lambda: store.column("targets").min(axis=0) >= 0)
