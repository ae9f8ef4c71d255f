"""A picture of a fitted variogram."""

import numpy as np
from matplotlib.axes import Axes

from nearkin.plots import _style as style
from nearkin.rbf.kriging import KrigingRegressor


def variogram(model: KrigingRegressor, *, bins: int = 15, ax: Axes | None = None) -> Axes:
    """A kriging model's variogram, with the semivariances of its sites' pairs. A larger dot holds more pairs.

    The curve is fitted by likelihood and not to the dots, so it follows them closely only at the short distances
    that decide the predictions.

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
    distances, ax = np.linspace(0, 1.05 * lags.max() or model.range_, 300), style.axes(ax)
    curve = ax.plot(distances, model.semivariance(distances), color=style.BLUE, linewidth=2)[0]
    dots = ax.scatter(lags, semivariances, s=12 + 50 * pairs / pairs.max(), color=style.ORANGE, zorder=3, clip_on=False)
    ax.set(xlim=(0, distances[-1]), ylim=(0, None))
    style.legend(ax, [(curve, f"{model.variogram_} variogram"), (dots, "pairs of sites")])
    along = f" along {model.anisotropy_[1]:.0f}°" if model.anisotropy_ else ""
    sizes = (float(f"{each:.3g}") for each in (model.nugget_, model.partial_sill_, model.range_))
    title = "Nugget {:,g}; partial sill {:,g}; range {:,g}".format(*sizes)
    return style.label(ax, "distance" + along + " (km)" * (model.metric == "great_circle"), "semivariance", title)
