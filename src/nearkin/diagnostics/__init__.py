"""Answers to the questions that come up about an instance-based model and its data.

Every tool takes a raw table, which goes through :class:`~nearkin.TableEncoder`, or a numeric array or sparse matrix,
whose Euclidean distances are used as they are.
"""

from nearkin.diagnostics._compare import Comparison, compare
from nearkin.diagnostics._dimensionality import Dimensionality, dimensionality
from nearkin.diagnostics._evaluate import Evaluation, evaluate
from nearkin.diagnostics._labels import (
    BayesErrorBounds,
    Condensed,
    SuspectLabels,
    bayes_error_bounds,
    condense,
    suspect_labels,
)
from nearkin.diagnostics._resampling import BiasVariance, LearningCurve, bias_variance, learning_curve
from nearkin.diagnostics._voronoi import VoronoiCells, voronoi_cells

__all__ = [
    "BayesErrorBounds",
    "BiasVariance",
    "Comparison",
    "Condensed",
    "Dimensionality",
    "Evaluation",
    "LearningCurve",
    "SuspectLabels",
    "VoronoiCells",
    "bayes_error_bounds",
    "bias_variance",
    "compare",
    "condense",
    "dimensionality",
    "evaluate",
    "learning_curve",
    "suspect_labels",
    "voronoi_cells",
]
