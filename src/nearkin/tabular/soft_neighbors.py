"""A smooth stand-in for the leave-one-out loss of k-NN, and its gradient in the attribute weights.

Each query has a fixed list of candidates. Their scores are ``terms @ weights``, and their say is a softmax of the
scores in units of the list's own spread, so the loss, like k-NN, does not depend on the local density.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin.neighbors.slopes import planes

# A row with a wrong label can cost no more than -log of this.
_LEAST_PROBABILITY = 0.02
# Keeps the spread of a list of equal scores from vanishing.
_LEAST_SPREAD = 0.02


class Slope(NamedTuple):
    """Each query's loss, and the gradient of their sum in the weights, log sharpness and log ridges."""

    losses: FloatArray
    weights: FloatArray
    sharpness: float
    ridges: FloatArray


@dataclass(frozen=True)
class SoftNeighbors:
    """Lists of equal length. ``terms`` has shape (queries, candidates, attributes).

    ``outcomes`` are the candidates' targets minus the query's, or for classes 1 where they agree and 0 elsewhere.
    For local linear fits, ``coordinates`` are the candidates' rows end to end, all instances, and the queries.
    """

    terms: FloatArray
    outcomes: FloatArray
    classes: bool
    coordinates: tuple[IntArray, FloatArray, FloatArray] | None = None

    def slope(self, weights: FloatArray, sharpness: float, ridges: FloatArray) -> Slope:
        length = self.outcomes.shape[1]
        terms = self.terms.reshape(-1, len(weights))
        scores = (terms @ weights.astype(terms.dtype)).reshape(-1, length)
        mean = scores.mean(axis=1, keepdims=True)
        centred = scores - mean
        variance = _dot(centred, centred)[:, None] / length + (_LEAST_SPREAD * mean) ** 2 + 1e-20
        rate = sharpness / np.sqrt(variance)
        votes = np.exp(np.maximum(-rate * (scores - scores.min(axis=1, keepdims=True)), -30))
        votes /= votes.sum(axis=1, keepdims=True)

        estimates, pulls, ridge_pulls = self._estimate(votes, ridges)
        if self.classes:
            losses, gains = -np.log(estimates + _LEAST_PROBABILITY), -1 / (estimates + _LEAST_PROBABILITY)
        else:  # Squared error that turns linear beyond one standard deviation of the target.
            roots = np.sqrt(1 + estimates**2)
            losses, gains = estimates**2 / (1 + roots), estimates / roots
        pulls *= -rate * gains[:, None]
        along = _dot(pulls, centred)[:, None]
        pulls -= along / (length * variance) * (centred + _LEAST_SPREAD**2 * mean)
        return Slope(losses, pulls.reshape(-1) @ terms, float(along.sum()), gains @ ridge_pulls)

    def _estimate(self, votes: FloatArray, ridges: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The local mean or local linear estimate, and its gradients in the logarithms of the votes and ridges."""
        means = _dot(votes, self.outcomes)
        if self.coordinates is None:
            return means, votes * (self.outcomes - means[:, None]), np.zeros((len(votes), len(ridges)))
        starts = np.arange(len(votes) + 1) * votes.shape[1]
        fits = planes(starts, *self.coordinates, votes.ravel(), self.outcomes.ravel(), ridges)
        influence = votes * (1 + fits.tilts.reshape(votes.shape).astype(votes.dtype))
        pulls = influence * fits.residuals.reshape(votes.shape).astype(votes.dtype)
        pulls -= votes * pulls.sum(axis=1, keepdims=True)
        return _dot(influence, self.outcomes), pulls, -fits.slopes * fits.leans * ridges


def _dot(left: FloatArray, right: FloatArray) -> FloatArray:
    return np.einsum("ij,ij->i", left, right)
