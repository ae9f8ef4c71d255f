"""The parts of ``sklearn.neighbors`` that need no search, or only describe one. They are scikit-learn's own."""

from sklearn.neighbors import (
    VALID_METRICS,
    VALID_METRICS_SPARSE,
    NearestCentroid,
    NeighborhoodComponentsAnalysis,
    sort_graph_by_row_values,
)

__all__ = [
    "VALID_METRICS",
    "VALID_METRICS_SPARSE",
    "NearestCentroid",
    "NeighborhoodComponentsAnalysis",
    "sort_graph_by_row_values",
]
