"""A picture of a fitted variogram."""

import numpy as np
from matplotlib.axes import Axes

from nearkin.plots import _style as style
from nearkin.rbf.kriging import KrigingRegressor


def variogram(model: KrigingRegressor, *, bins: int = 15, ax: Axes | None = None) -> Axes:
    """A kriging model's variogram, with the semivariances of its sites' pairs. A larger dot holds more pairs.

    The curve is fitted by likelihood and only held near the dots, so it follows them most closely at the short
    distances that decide the predictions. On the log scale, both describe the logarithms.

    Parameters
    ----------
    model : KrigingRegressor
    bins : int
        The dots, which reach to half the greatest distance between sites.
    ax : Axes, optional
    """
    if not hasattr(model, "empirical_variogram"):
        raise ValueError(f"variogram needs a fitted KrigingRegressor; got {model!r}.")
    lags, semivariances, pairs = model.empirical_variogram(bins).to_numpy().T
    distances = np.linspace(0, 1.05 * lags.max() or model.range_, 300)
    ax = style.axes(ax)
    (curve,) = ax.plot(distances, model.semivariance(distances), color=style.BLUE, linewidth=2)
    sizes = 12 + 50 * pairs / pairs.max()
    dots = ax.scatter(lags, semivariances, s=sizes, color=style.ORANGE, zorder=3, clip_on=False)
    ax.set(xlim=(0, distances[-1]), ylim=(0, None))
    style.legend(ax, [(curve, f"{model.variogram_} variogram"), (dots, "pairs of sites")])
    x_label = f"distance along {model.anisotropy_[1]:.0f}°" if model.anisotropy_ else "distance"
    if model.metric == "great_circle":
        x_label += " (km)"
    y_label = "semivariance of the logarithms" if model.target_scale_ == "log" else "semivariance"
    rounded = (float(f"{each:.3g}") for each in (model.nugget_, model.partial_sill_, model.range_))
    return style.label(ax, x_label, y_label, "Nugget {:,g}; partial sill {:,g}; range {:,g}".format(*rounded))
