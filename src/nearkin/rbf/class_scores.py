"""Classes as least-squares targets, and the fitted scores as probabilities.

The scores estimate 0/1 indicators but stray outside [0, 1]. One rising curve, the same for every class, maps them to
the inputs of a softmax, so the best score stays the most probable class. The curve mixes a line with two softened
logarithms: a logarithm alone would leave scores that are already probabilities unchanged, and the line sharpens timid
ones.
"""

from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from nearkin._arrays import FloatArray, IntArray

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
