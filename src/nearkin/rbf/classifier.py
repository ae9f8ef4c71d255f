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
from nearkin.base.eager import weighted_rows, weights_or_ones
from nearkin.base.explanation import Explanation
from nearkin.base.fitted import fitting, saved_array
from nearkin.base.validation import check_labels, check_points
from nearkin.rbf.network import RBFNetwork, held_out_outputs
from nearkin.rbf.network_training import SCORED_ROWS, Rows

# The calibration curve is a mixture of a straight line and of two S-shaped curves, which bend at these scores.
_KNEES = (0.1, 0.005)
_CURVE_TERMS = 1 + len(_KNEES)
# These bounds on the mixture keep the curve rising.
_LOWER_BOUNDS = (0.1, 0.0, 0.0)
_USUAL_CURVE = np.array([0.1, 0.0, 1.0])
_MOST_CALIBRATED_SCORES = 2_000_000


@dataclass(frozen=True)
class ClassCoding:
    """A score for each class of each output, side by side. Two classes share one score, from -1 to 1."""

    class_counts: tuple[int, ...]

    @property
    def widths(self) -> list[int]:
        return [1 if count == 2 else count for count in self.class_counts]

    def encode(self, codes: IntArray) -> FloatArray:
        """The ideal scores for class numbers of shape (rows, outputs)."""
        scores = []
        for column, count in zip(codes.T[:, :, None], self.class_counts, strict=True):
            scores.append(2 * column - 1 if count == 2 else column == np.arange(count))
        return np.hstack(scores, dtype=float)

    def indicators(self, scores: FloatArray) -> list[FloatArray]:
        """For each output, the estimates of its classes' 0/1 indicators, of shape (rows, classes)."""
        estimates = []
        for own, count in zip(self._by_output(scores), self.class_counts, strict=True):
            estimates.append((1 + own * [-1, 1]) / 2 if count == 2 else own)
        return estimates

    def deciding_scores(self, scores: FloatArray) -> IntArray:
        """For each row and output, the position of the score that gives the winner."""
        starts = np.cumsum([0, *self.widths[:-1]])
        return starts + np.column_stack([own.argmax(axis=1) for own in self._by_output(scores)])

    def fit_curves(self, scores: FloatArray, codes: IntArray, weights: FloatArray) -> FloatArray:
        """A calibration curve for each output, from scores that were made without their own rows."""
        outputs = zip(self.indicators(scores), codes.T, strict=True)
        return np.array([_fit_curve(estimates, classes, weights, 1e-12).x for estimates, classes in outputs])

    def log_loss(self, scores: FloatArray, codes: IntArray, weights: FloatArray) -> float:
        """The loss after calibration. Squared error would blame scores for overshooting on the right side."""
        outputs = zip(self.indicators(scores), codes.T, strict=True)
        return sum(_fit_curve(estimates, classes, weights, 1e-6).fun for estimates, classes in outputs)

    def _by_output(self, scores: FloatArray) -> list[FloatArray]:
        return np.split(scores, np.cumsum(self.widths)[:-1], axis=1)


def _fit_curve(scores: FloatArray, classes: IntArray, weights: FloatArray, tolerance: float) -> optimize.OptimizeResult:
    """The curve of least log loss, and that loss."""
    terms, shares = _curve_terms(scores), weights / weights.sum()
    # As in Platt's method, the labels are smoothed by one imagined row, which keeps the curve finite where the classes
    # separate.
    effective_rows = 1 / np.square(shares).sum()
    smoothing = 1 / (effective_rows + 1)
    labels = smoothing * np.outer(np.ones(len(scores)), np.bincount(classes, shares, scores.shape[1]))
    labels[np.arange(len(scores)), classes] += 1 - smoothing

    def loss_and_gradient(curve: FloatArray) -> tuple[float, FloatArray]:
        logs = special.log_softmax(terms @ curve, axis=1)
        gradient = np.tensordot(shares[:, None] * (np.exp(logs) - labels), terms)
        # A weak ridge decides the mixture where the scores are too few, or too alike, to do so.
        ridge_gradient = 0.02 * smoothing * (curve - _USUAL_CURVE)
        penalty = ridge_gradient @ (curve - _USUAL_CURVE) / 2
        return penalty - shares @ (labels * logs).sum(axis=1), gradient + ridge_gradient

    arguments = {"bounds": optimize.Bounds(_LOWER_BOUNDS), "options": {"ftol": tolerance, "gtol": 1e-9}}
    return optimize.minimize(loss_and_gradient, _USUAL_CURVE, jac=True, method="L-BFGS-B", **arguments)


def _curve_terms(scores: FloatArray) -> FloatArray:
    return np.stack([scores, *(np.arcsinh(scores / knee) for knee in _KNEES)], axis=-1)


class RBFNetworkClassifier(ClassifierMixin, RBFNetwork):
    """A radial basis function network with a score per class, and probabilities calibrated by leave-one-out.

    The scores are ridge fits of the classes' 0/1 indicators. Two classes share one score: the second's minus the
    first's. With several outputs, the scores of each follow those of the one before.

    Parameters
    ----------
    n_centers, centers, width, alpha, normalize, standardize, refine_iterations, random_state, n_jobs
        As in ``RBFNetworkRegressor``.

    Attributes
    ----------
    centers_, widths_, scales_, alpha_
        As in ``RBFNetworkRegressor``.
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
            layer, rows = self._train(Rows.as_given(points, codes, weights, coding.encode), coding.log_loss)
            slopes, self.intercept_ = layer.path.solve(layer.alpha)
            self.coef_ = slopes.T.copy()
            count = min(SCORED_ROWS, _MOST_CALIBRATED_SCORES // len(self.coef_))
            sample = rows.sample(count)
            scores, _ = layer.leave_one_out(rows[:count], self.n_jobs)
            self._adopt_classes(classes, coding.fit_curves(scores, codes[sample.positions], sample.weights))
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
        total = "the predicted class's score"
        if self._coding.class_counts == (2,):
            total = "a score that is positive for the second class"
        return self._explain(X, self.predict(X), self._coding.deciding_scores(outputs), total)

    def _encode_labels(self, y: Data, rows: int) -> tuple[list[AnyArray], AnyArray]:
        columns = check_labels(self, y, rows).reshape(rows, -1).T
        classes, codes = zip(*(np.unique(column, return_inverse=True) for column in columns), strict=True)
        return list(classes), np.column_stack(codes)

    def _probabilities(self, scores: FloatArray, curves: FloatArray) -> Responses:
        outputs = zip(self._coding.indicators(scores), curves, strict=True)
        probabilities = [special.softmax(_curve_terms(estimates) @ curve, axis=1) for estimates, curve in outputs]
        return probabilities if len(probabilities) > 1 else probabilities[0]

    def _labels_from(self, probabilities: Responses) -> AnyArray:
        if not isinstance(probabilities, list):
            return self._classes[0][probabilities.argmax(axis=1)]
        pairs = zip(self._classes, probabilities, strict=True)
        return np.column_stack([classes[each.argmax(axis=1)] for classes, each in pairs])

    def _leave_one_out(
        self, settings: Sequence[Setting], X: Data, y: Data, sample_weight: Data = None
    ) -> Iterator[Responses | None]:
        points = self._queries(X)
        _, codes = self._encode_labels(y, len(points))
        weights = weights_or_ones(sample_weight, len(points))
        for scores in held_out_outputs(self, settings, y, Rows.as_given(points, codes, weights, self._coding.encode)):
            if scores is None:
                yield None
            else:
                yield self._probabilities(scores, self._coding.fit_curves(scores, codes, weights))

    def _adopt_classes(self, classes: list[AnyArray], curves: FloatArray) -> None:
        self._classes, self._curves, self._coding = classes, curves, ClassCoding(tuple(map(len, classes)))
        self.classes_ = classes if len(classes) > 1 else classes[0]

    def _export(self) -> dict[str, Any]:
        return super()._export() | {"classes": self._classes, "calibration": self._curves}

    def _restore(self, state: State) -> None:
        classes = [np.asarray(labels) for labels in state["classes"]]
        if not classes or any(labels.ndim != 1 or not labels.size for labels in classes):
            raise ValueError("The saved 'classes' must hold a list of labels for each output.")
        self._adopt_classes(classes, saved_array(state, "calibration", len(classes), _CURVE_TERMS))
        self._restore_layers(state, (sum(self._coding.widths),))
