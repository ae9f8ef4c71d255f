"""A smooth stand-in for the leave-one-out loss of k-NN, and its gradient in the attribute weights.

Each query has a fixed list of candidates. Their scores are ``terms @ weights``, and their say is a softmax of the
scores in units of the list's own spread, so the loss, like k-NN, does not depend on the local density.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nearkin._arrays import FloatArray

# A row with a wrong label can cost no more than -log of this.
_LEAST_PROBABILITY = 0.02
# Keeps the spread of a list of equal scores from vanishing.
_LEAST_SPREAD = 0.02


class Slope(NamedTuple):
    """Each query's loss, and the gradient of their sum in the weights and the log sharpness."""

    losses: FloatArray
    weights: FloatArray
    sharpness: float


@dataclass(frozen=True)
class SoftNeighbors:
    """Lists of equal length. ``terms`` has shape (queries, candidates, attributes).

    ``outcomes`` are the candidates' targets minus the query's, or for classes 1 where they agree and 0 elsewhere.
    """

    terms: FloatArray
    outcomes: FloatArray
    classes: bool

    def slope(self, weights: FloatArray, sharpness: float) -> Slope:
        length = self.outcomes.shape[1]
        terms = self.terms.reshape(-1, len(weights))
        scores = (terms @ weights.astype(terms.dtype)).reshape(-1, length)
        mean = scores.mean(axis=1, keepdims=True)
        centred = scores - mean
        variance = _dot(centred, centred)[:, None] / length + (_LEAST_SPREAD * mean) ** 2 + 1e-20
        rate = sharpness / np.sqrt(variance)
        votes = np.exp(np.maximum(-rate * (scores - scores.min(axis=1, keepdims=True)), -30))
        votes /= votes.sum(axis=1, keepdims=True)

        estimates = _dot(votes, self.outcomes)
        pulls = votes * (self.outcomes - estimates[:, None])
        if self.classes:
            losses, gains = -np.log(estimates + _LEAST_PROBABILITY), -1 / (estimates + _LEAST_PROBABILITY)
        else:  # Squared error that turns linear beyond one standard deviation of the target.
            roots = np.sqrt(1 + estimates**2)
            losses, gains = estimates**2 / (1 + roots), estimates / roots
        pulls *= -rate * gains[:, None]
        along = _dot(pulls, centred)[:, None]
        pulls -= along / (length * variance) * (centred + _LEAST_SPREAD**2 * mean)
        return Slope(losses, pulls.reshape(-1) @ terms, float(along.sum()))


def _dot(left: FloatArray, right: FloatArray) -> FloatArray:
    return np.einsum("ij,ij->i", left, right)
