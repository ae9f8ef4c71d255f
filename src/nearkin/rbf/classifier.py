"""Classification with a network of Gaussian units."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import optimize, special
from sklearn.base import ClassifierMixin
from sklearn.utils.metaestimators import available_if

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, State
from nearkin.base.contract import Responses, Setting
from nearkin.base.eager import every_weight, weighted_rows
from nearkin.base.explanation import Explanation
from nearkin.base.fitted import fitting, saved_array
from nearkin.base.validation import check_labels, check_points
from nearkin.rbf.network import RBFNetwork, held_out_outputs
from nearkin.rbf.network_training import SCORED_ROWS
from nearkin.rbf.rows import Rows

CURVE_TERMS = 3
_KNEES = (0.1, 0.005)
_LOWER_BOUNDS = (0.1, 0.0, 0.0)
_NEUTRAL = np.array([0.1, 0.0, 1.0])


@dataclass(frozen=True)
class ClassCoding:
    """A score per class of each output, side by side. Two classes share one score, from -1 to 1."""

    class_counts: tuple[int, ...]

    @property
    def widths(self) -> list[int]:
        return [1 if count == 2 else count for count in self.class_counts]

    def encode(self, codes: IntArray) -> FloatArray:
        """The ideal scores for class numbers of shape (rows, outputs)."""
        pairs = zip(codes.T[:, :, None], self.class_counts, strict=True)
        return np.hstack(
            [2 * code - 1 if count == 2 else code == np.arange(count) for code, count in pairs], dtype=float
        )

    def split(self, scores: FloatArray) -> list[FloatArray]:
        """For each output, its estimated indicators, of shape (rows, classes)."""
        pairs = zip(np.split(scores, np.cumsum(self.widths)[:-1], axis=1), self.class_counts, strict=True)
        return [(1 + part * [-1, 1]) / 2 if count == 2 else part for part, count in pairs]

    def deciding_scores(self, scores: FloatArray) -> IntArray:
        """For each row and output, the position of the score that gives the winner."""
        starts = np.cumsum([0, *self.widths[:-1]])
        return starts + np.column_stack([part.argmax(axis=1) for part in np.split(scores, starts[1:], axis=1)])

    def fit_curves(self, scores: FloatArray, codes: IntArray, weights: FloatArray) -> FloatArray:
        """A curve per output, from scores that were made without their own rows."""
        return np.array([_fit_curve(*pair, weights, 1e-12).x for pair in zip(self.split(scores), codes.T, strict=True)])

    def log_loss(self, scores: FloatArray, codes: IntArray, weights: FloatArray) -> float:
        """What is left after calibration. Squared error would blame scores for overshooting on the right side."""
        return sum(_fit_curve(*pair, weights, 1e-6).fun for pair in zip(self.split(scores), codes.T, strict=True))


def calibrated_probabilities(scores: FloatArray, curve: FloatArray) -> FloatArray:
    """Both ``scores`` and the result have shape (rows, classes)."""
    return special.softmax(_terms(scores) @ curve, axis=1)


def _fit_curve(scores: FloatArray, classes: IntArray, weights: FloatArray, tolerance: float) -> optimize.OptimizeResult:
    """The curve of least log loss, and that loss."""
    terms, shares = _terms(scores), weights / weights.sum()
    # As in Platt's method, one imagined row of doubt keeps the curve finite where the classes separate.
    doubt = 1 / (1 / np.square(shares).sum() + 1)
    wanted = doubt * np.outer(np.ones(len(scores)), np.bincount(classes, shares, scores.shape[1]))
    wanted[np.arange(len(scores)), classes] += 1 - doubt

    def loss(curve: FloatArray) -> tuple[float, FloatArray]:
        logs = special.log_softmax(terms @ curve, axis=1)
        gradient = np.tensordot(shares[:, None] * (np.exp(logs) - wanted), terms)
        # A weak pull decides the mixture where the scores are too few, or too alike, to do so.
        pull = 0.02 * doubt * (curve - _NEUTRAL)
        return pull @ (curve - _NEUTRAL) / 2 - shares @ (wanted * logs).sum(axis=1), gradient + pull

    bounds, options = optimize.Bounds(_LOWER_BOUNDS), {"ftol": tolerance, "gtol": 1e-9}
    return optimize.minimize(loss, _NEUTRAL, jac=True, method="L-BFGS-B", bounds=bounds, options=options)


def _terms(scores: FloatArray) -> FloatArray:
    return np.stack([scores, *(np.arcsinh(scores / knee) for knee in _KNEES)], axis=-1)


_MOST_CALIBRATED_SCORES = 2_000_000


class RBFNetworkClassifier(ClassifierMixin, RBFNetwork):
    """A radial basis function network with a score per class, and probabilities calibrated by leave-one-out.

    The scores are ridge fits of the classes' 0/1 indicators. Two classes share one score: the second's minus the
    first's. With several outputs, the scores of each follow those of the one before.

    {parameters}
    coef_ : ndarray of shape (scores, units)
    intercept_ : ndarray of shape (scores,)
    classes_ : ndarray of shape (classes,), or a list of them for several outputs

    Examples
    --------
    >>> from sklearn.datasets import make_circles
    >>> from nearkin import RBFNetworkClassifier
    >>> X, y = make_circles(200, noise=0.05, factor=0.4, random_state=0)
    >>> RBFNetworkClassifier(20, random_state=0).fit(X, y).predict([[0, 0.4], [1, 0]])
    array([1, 0])
    """

    __module__ = "nearkin"

    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Place and size the units, fit the scores, and calibrate them.

        Parameters
        ----------
        X : array or table of shape (rows, columns)
        y : labels of shape (rows,) or (rows, outputs)
        sample_weight : array of shape (rows,), optional
            A row of weight 3 counts as three copies of it.
        """
        with fitting(self, X, y):
            points = check_points(self, X, reset=True)
            classes, codes = self._encode_labels(y, len(points))
            points, codes, weights = weighted_rows(sample_weight, points, codes)
            coding = ClassCoding(tuple(map(len, classes)))
            layer, rows = self._train(points, codes, weights, coding.encode, coding.log_loss)
            slopes, self.intercept_ = layer.path.solve(layer.alpha)
            self.coef_ = slopes.T.copy()
            count = min(SCORED_ROWS, _MOST_CALIBRATED_SCORES // len(self.coef_))
            scores, sample = layer.leave_one_out(rows[:count], self.n_jobs)[0], rows.sample(count)
            self._publish_classes(classes, coding.fit_curves(scores, codes[sample.positions], sample.weights))
        return self

    @available_if(lambda self: len(getattr(self, "_classes", ())) <= 1)
    def decision_function(self, X: Data) -> FloatArray:
        """The scores of a single output, of shape (queries, classes), or (queries,) for two classes.

        Parameters
        ----------
        X : array or table of shape (queries, columns)
        """
        scores = self._outputs(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict_proba(self, X: Data) -> Responses:
        """The classes' probabilities, of shape (queries, classes), or a list of such arrays for several outputs.

        Parameters
        ----------
        X : array or table of shape (queries, columns)
        """
        return self._probabilities(self._outputs(X), self._curves)

    def predict(self, X: Data) -> AnyArray:
        """The most probable class, of shape (queries,) or (queries, outputs).

        Parameters
        ----------
        X : array or table of shape (queries, columns)
        """
        return self._labels_from(self.predict_proba(X))

    def explain(self, X: Data) -> Explanation:
        """Each unit's ``id``, ``distance``, activation as ``value``, coefficient as ``weight``, and ``contribution``.

        Id -1 is the intercept. The contributions add up to the predicted class's entry in ``decision_function``; with
        two classes, to the one score, which is positive for the second class.

        Parameters
        ----------
        X : array or table of shape (queries, columns)
        """
        outputs = self._outputs(X)
        two, scores = self._coding.class_counts == (2,), self._coding.deciding_scores(outputs)
        total = "a score that is positive for the second class" if two else "the predicted class's score"
        return self._explain(X, self.predict(X), scores, total)

    def _encode_labels(self, y: Data, rows: int) -> tuple[list[AnyArray], AnyArray]:
        columns = check_labels(self, y, rows).reshape(rows, -1).T
        classes, codes = zip(*(np.unique(column, return_inverse=True) for column in columns), strict=True)
        return list(classes), np.column_stack(codes)

    def _probabilities(self, scores: FloatArray, curves: FloatArray) -> Responses:
        each = list(map(calibrated_probabilities, self._coding.split(scores), curves))
        return each if len(each) > 1 else each[0]

    def _labels_from(self, probabilities: Responses) -> AnyArray:
        if not isinstance(probabilities, list):
            return self._classes[0][probabilities.argmax(axis=1)]
        pairs = zip(self._classes, probabilities, strict=True)
        return np.column_stack([classes[each.argmax(axis=1)] for classes, each in pairs])

    def _leave_one_out(
        self, settings: Sequence[Setting], X: Data, y: Data, sample_weight: Data = None
    ) -> Iterator[Responses | None]:
        points = self._queries(X)
        codes, weights = self._encode_labels(y, len(points))[1], every_weight(sample_weight, len(points))
        for scores in held_out_outputs(self, settings, y, Rows.as_given(points, codes, weights, self._coding.encode)):
            yield (
                None if scores is None else self._probabilities(scores, self._coding.fit_curves(scores, codes, weights))
            )

    def _publish_classes(self, classes: list[AnyArray], curves: FloatArray) -> None:
        self._classes, self._curves, self._coding = classes, curves, ClassCoding(tuple(map(len, classes)))
        self.classes_ = classes if len(classes) > 1 else classes[0]

    def _export(self) -> dict[str, Any]:
        return super()._export() | {"classes": self._classes, "calibration": self._curves}

    def _restore(self, state: State) -> None:
        classes = [np.asarray(labels) for labels in state["classes"]]
        if not classes or any(labels.ndim != 1 or not labels.size for labels in classes):
            raise ValueError("The saved 'classes' must hold a list of labels for each output.")
        self._publish_classes(classes, saved_array(state, "calibration", len(classes), CURVE_TERMS))
        self._restore_layers(state, (sum(self._coding.widths),))
