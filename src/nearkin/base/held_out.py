"""Deal rows into folds, and measure the loss of each row that was held out.

Every part of nearkin that judges a model on held-out rows takes its folds and its losses from here. ``groups`` always
has a label for each row, and rows with the same label are held out together. ``base/copies.py`` finds those labels.
"""

from typing import TypeAlias

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray

# The positions of the training rows, and of the held-out rows.
Fold: TypeAlias = tuple[IntArray, IntArray]
Random: TypeAlias = np.random.Generator | np.random.RandomState

# A model that rules out the true class gets this probability for it, so that one row cannot make the loss infinite.
_LEAST_PROBABILITY = 1e-6


def shuffled_rows(groups: IntArray, random: Random, classes: IntArray | None = None) -> IntArray:
    """A random order of the rows, in which the rows of each group follow one another.

    With ``classes``, which are codes from 0, every stretch of the order holds the classes in their usual proportions.
    """
    return np.argsort(_group_ranks(groups, random, classes), kind="stable")


def fold_labels(groups: IntArray, n_folds: int, random: Random, classes: IntArray | None = None) -> IntArray:
    """A fold from 0 for each row. The folds get equal numbers of groups, and no group is divided.

    With ``classes``, the folds are stratified. If there are fewer groups than folds, each group is a fold.
    """
    ranks = _group_ranks(groups, random, classes)
    n_groups = ranks.max() + 1
    # Consecutive ranks share a fold, since a stratified order is balanced over each of its stretches.
    return ranks * min(n_folds, n_groups) // n_groups


def folds_of(labels: IntArray) -> list[Fold]:
    """The training rows and the held-out rows of each fold that ``labels`` names."""
    return [(np.flatnonzero(labels != fold), np.flatnonzero(labels == fold)) for fold in np.unique(labels)]


def _group_ranks(groups: IntArray, random: Random, classes: IntArray | None) -> IntArray:
    """For each row, the place of its group in a random order of the groups."""
    _, first_rows, group_of_row = np.unique(groups, return_index=True, return_inverse=True)
    order: IntArray = random.permutation(len(first_rows))
    if classes is not None:
        # A group counts as being of the class of its first row.
        order = _stratified(order, classes[first_rows], random)
    return np.argsort(order)[group_of_row]


def _stratified(order: IntArray, classes: IntArray, random: Random) -> IntArray:
    """Rearrange a random order so that the members of each class are spread evenly from its start to its end."""
    by_class = order[np.argsort(classes[order], kind="stable")]
    classes = classes[by_class]
    sizes = np.bincount(classes)
    starts = np.cumsum(sizes) - sizes
    rank_in_class = np.arange(len(classes)) - starts[classes]
    # Without a random shift for each class, a class of one row would always land in the same fold.
    shifts = random.random(len(sizes))
    progress = (rank_in_class + shifts[classes]) / sizes[classes]
    return by_class[np.argsort(progress)]


def squared_losses(actual: FloatArray, predicted: FloatArray, weights: FloatArray | None = None) -> FloatArray:
    """Each row's squared error over the variance of the targets, so that the mean loss is 1 − R².

    With several outputs, the loss is their mean. An output that never varies is not rescaled.
    """
    actual = actual.reshape(len(actual), -1)
    # Squares in the targets' own unit could overflow or underflow, so the range serves as the unit.
    ranges = np.ptp(actual, axis=0)
    units = np.where(ranges > 0, ranges, 1.0)
    scaled = (actual - actual[0]) / units
    deviations = scaled - np.average(scaled, axis=0, weights=weights)
    variances = np.average(deviations**2, axis=0, weights=weights)
    errors = (predicted.reshape(actual.shape) - actual) / units
    return np.mean(errors**2 / np.where(variances > 0, variances, 1.0), axis=1)


def log_losses(classes: IntArray, probabilities: FloatArray) -> FloatArray:
    """Each row's negative log probability of its true class. ``classes`` number the columns of ``probabilities``."""
    of_true_class = probabilities[np.arange(len(classes)), classes]
    return np.log(1 / np.maximum(of_true_class, _LEAST_PROBABILITY))


def brier_losses(classes: IntArray, probabilities: FloatArray) -> FloatArray:
    """Each row's Brier score: the squared distance between its probabilities and its one-hot true class."""
    of_true_class = probabilities[np.arange(len(classes)), classes]
    return np.einsum("ij,ij->i", probabilities, probabilities) - 2 * of_true_class + 1


def poisson_deviances(actual: FloatArray, predicted: FloatArray) -> FloatArray:
    """Each row's Poisson deviance, which suits counts and other amounts that cannot be negative."""
    # A prediction of zero for a positive amount would have an infinite deviance.
    predicted = np.maximum(predicted, _LEAST_PROBABILITY * (np.mean(actual) or 1.0))
    ratios = np.where(actual > 0, actual / predicted, 1.0)
    return 2 * (actual * np.log(ratios) - actual + predicted)


def row_scores(
    actual: AnyArray, predicted: AnyArray, *, has_classes: bool, weights: FloatArray | None = None
) -> FloatArray:
    """A score for each row, whose mean is the accuracy for classes and R² for numbers."""
    if has_classes:
        return (predicted == actual).astype(np.float64)
    return 1 - squared_losses(actual, predicted, weights)


def standard_error(values: FloatArray, groups: IntArray | None = None, weights: FloatArray | None = None) -> float:
    """The standard error of a weighted mean, when only rows of different groups are independent.

    It is NaN if there is only one group.
    """
    groups = np.arange(len(values)) if groups is None else groups
    shares = np.full(len(values), 1 / len(values)) if weights is None else weights / weights.sum()
    n_groups = np.count_nonzero(np.bincount(groups, shares))
    if n_groups < 2:
        return np.nan
    group_deviations = np.bincount(groups, shares * (values - shares @ values))
    return float(np.sqrt(group_deviations @ group_deviations * n_groups / (n_groups - 1)))


def is_lower(losses: FloatArray, others: FloatArray, margin: float = 0.0) -> bool:
    """Whether ``losses`` average below ``others``, another model's losses, by over ``margin`` standard errors."""
    gains = others - losses
    return bool(gains.mean() > margin * np.nan_to_num(standard_error(gains)))
