"""Classification with a network of Gaussian units."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.metaestimators import available_if

from nearkin._arrays import AnyArray, Data, FloatArray, State
from nearkin.base.contract import Responses, Setting
from nearkin.base.eager import every_weight, weighted_rows
from nearkin.base.explanation import Explanation
from nearkin.base.fitted import fitting, saved_array
from nearkin.base.validation import check_labels, check_points
from nearkin.rbf.class_scores import CURVE_TERMS, ClassCoding, calibrated_probabilities
from nearkin.rbf.held_out import held_out_outputs
from nearkin.rbf.network import RBFNetwork
from nearkin.rbf.network_training import SCORED_ROWS
from nearkin.rbf.rows import Rows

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
