"""Pictures of models and diagnostics. Each function draws on ``ax``, or on a new figure, and returns the Axes."""

from nearkin.plots._curves import bias_variance, distance_concentration, learning_curve, leave_one_out_curve
from nearkin.plots._evidence import attribute_weights, neighbors
from nearkin.plots._fits import local_fit, neighborhood, rbf_units, smooth
from nearkin.plots._held_out import calibration, confusion, precision_recall, residuals
from nearkin.plots._regions import decision_surface, error_map, exceedance_map, interpolated_map, variogram, voronoi

__all__ = [
    "attribute_weights",
    "bias_variance",
    "calibration",
    "confusion",
    "decision_surface",
    "distance_concentration",
    "error_map",
    "exceedance_map",
    "interpolated_map",
    "learning_curve",
    "leave_one_out_curve",
    "local_fit",
    "neighborhood",
    "neighbors",
    "precision_recall",
    "rbf_units",
    "residuals",
    "smooth",
    "variogram",
    "voronoi",
]
