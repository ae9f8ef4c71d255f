"""Fit a map by the name of a method, or choose the method that best fills the gaps between the sites."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.utils import check_array

from nearkin._arrays import Data, FloatArray, IntArray
from nearkin._errors import listed
from nearkin.base.held_out import fold_labels, folds_of
from nearkin.base.validation import check_choice
from nearkin.encoding.covariates import encode_for_folds
from nearkin.linear.regressor import LeastSquaresRegressor
from nearkin.loess.regressor import LoessRegressor
from nearkin.neighbors.knn import KNeighborsRegressor
from nearkin.neighbors.shepard import ShepardRegressor
from nearkin.rbf.interpolant import RBFInterpolant
from nearkin.rbf.kriging import KrigingRegressor
from nearkin.rbf.network import RBFNetworkRegressor
from nearkin.rbf.sites import Sites, number_equal_rows
from nearkin.rbf.variogram import centre_on_globe, place_on_globe
from nearkin.search.metric import resolve_metric

_ESTIMATORS = {
    "kriging": KrigingRegressor,
    "spline": RBFInterpolant,
    "shepard": ShepardRegressor,
    "knn": KNeighborsRegressor,
    "loess": LoessRegressor,
    "rbf": RBFNetworkRegressor,
    "linear": LeastSquaresRegressor,
}
# "best" compares these, and the first wins a tie.
_COMPARED = ("kriging", "spline", "shepard")
_WITH_GREAT_CIRCLES = ("kriging", "shepard", "knn")
# Shepard's method weighs all the sites, which is too slow to compare on more than this many.
_MOST_SITES_WEIGHED = 20_000
_NEIGHBORS_OF_A_LARGE_SURVEY = 32

# Leaving out one site is a fair test unless the map's cells lie this many times farther from the nearest site than the
# sites lie from each other.
_MOST_GAP_RATIO = 1.5
_FOLDS = 5
_MOST_BLOCKS = 1_000
_SAMPLED_POINTS = 4_000


@dataclass(frozen=True, eq=False)
class FittedMap:
    """What ``fit_map`` returns: a method and its fitted estimator. It takes points as (x, y), with x running east.

    Attributes
    ----------
    method : str
    estimator : regressor
        On the globe its columns are (latitude, longitude), or for the spline, three coordinates in space.
    degrees : bool
        Whether x and y are longitude and latitude.
    errors : dict
        If methods were compared, the root mean squared error of each, from the best to the worst.
    gap : float or None
        If blocks of sites were held out for that, their mean distance to the nearest remaining site, in kilometres on
        the globe. ``None`` means that one site was held out at a time.
    """

    __module__ = "nearkin"

    method: str
    estimator: Any
    degrees: bool
    errors: dict[str, float] = field(default_factory=dict)
    gap: float | None = None
    _middle_longitude: float = field(default=0.0, repr=False)

    def predict(self, X: Data, covariates: Data = None, exceed: float | None = None) -> pd.DataFrame:
        """A row for each point, with its ``value``. Kriging adds ``std_error`` and, if asked, ``exceedance``.

        Parameters
        ----------
        X : array or table of shape (points, 2)
        covariates : array or table, optional
            Those of the points, if the map was fitted with any. Only kriging uses them.
        exceed : float, optional
            ``exceedance`` is the chance of a value above this one.
        """
        inputs = self._inputs(_checked_points(X))
        if self.method != "kriging":
            if exceed is not None:
                raise ValueError(
                    f"Only kriging gives the chance of exceeding a value, but this map is by {self.method}."
                )
            return pd.DataFrame({"value": self.estimator.predict(inputs)})
        values, errors = self.estimator.predict(inputs, return_std=True, covariates=covariates)
        bands = {"value": values, "std_error": errors}
        if exceed is not None:
            bands["exceedance"] = self.estimator.predict_exceedance(inputs, exceed, covariates)
        return pd.DataFrame(bands)

    def _fit(self, points: FloatArray, values: FloatArray, covariates: Data) -> "FittedMap":
        estimator = clone(self.estimator).fit(self._inputs(points), values, **self._arguments(covariates))
        return replace(self, estimator=estimator)

    def _arguments(self, covariates: Data) -> dict[str, Data]:
        """What the estimator takes beside the points. Only kriging takes covariates."""
        if self.method != "kriging" or (isinstance(covariates, np.ndarray) and not covariates.size):
            return {}
        return {"covariates": covariates}

    def _inputs(self, points: FloatArray) -> FloatArray:
        if not self.degrees:
            return points
        if self.method in _WITH_GREAT_CIRCLES:
            return points[:, ::-1]
        if self.method == "spline":
            return _in_space(points)  # The spline has no metric, but chords serve it as well as arcs.
        # The other methods work on a flat map, which must not be cut where the sites are.
        turns = np.round((points[:, 0] - self._middle_longitude) / 360)
        return np.column_stack([points[:, 0] - 360 * turns, points[:, 1]])


def fit_map(
    X: Data,
    y: Data,
    method: str = "best",
    *,
    at: Data = None,
    covariates: Data = None,
    degrees: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> FittedMap:
    """Fit a surface to scattered measurements, by a named method or by the one that predicts them best.

    Parameters
    ----------
    X : array or table of shape (sites, 2)
        The coordinate that runs east, and then the one that runs north.
    y : array of shape (sites,)
    method : {"best", "kriging", "spline", "shepard", "knn", "loess", "rbf", "linear"}, default="best"
        "best" compares the first three on held-out sites. The spline chooses its own smoothing.
    at : array or table of shape (cells, 2), optional
        The places that will be mapped, or a sample of them. "best" then holds out gaps as wide as those in which these
        places lie. Without them it holds out one site at a time.
    covariates : array or table, optional
        Those of the sites, for kriging.
    degrees : bool, default=False
        Whether the coordinates are longitude and latitude. The first four methods then measure over the globe.
    settings : dict, optional
        Arguments of the estimator. With "best", each goes to the methods that have it.

    Examples
    --------
    >>> import numpy as np
    >>> import nearkin
    >>> sites = np.random.default_rng(0).random((30, 2))
    >>> fitted = nearkin.fit_map(sites, sites[:, 0] + 2 * sites[:, 1], "spline")
    >>> fitted.predict([[0.5, 0.25]]).round(3)
       value
    0    1.0
    """
    points, values = _checked_points(X), check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
    if values.shape != (len(points),):
        raise ValueError(f"y must have a value for each of the {len(points)} sites; got shape {values.shape}.")
    names = _COMPARED if check_choice("method", method, ("best", *_ESTIMATORS)) == "best" else (method,)
    if covariates is not None and "kriging" not in names:
        raise ValueError(f"Only kriging takes covariates; got method={method!r}.")
    settings = dict(settings or {})
    if "metric" in settings:
        degrees = settings["metric"] == "great_circle"
    middle = _middle_longitude(points) if degrees else 0.0
    estimators = _estimators(names, settings, degrees, len(points))
    candidates = [FittedMap(name, estimators[name], degrees, _middle_longitude=middle) for name in names]
    chosen = candidates[0]
    if len(candidates) > 1:
        cells = None if at is None else _checked_points(at)
        # Only the warnings of the winner's own fit bear on the map.
        with warnings.catch_warnings(action="ignore"):
            chosen = _best_of(candidates, points, values, encode_for_folds(covariates, len(points)), cells)
    return chosen._fit(points, values, covariates)


def _estimators(names: tuple[str, ...], settings: dict[str, Any], degrees: bool, rows: int) -> dict[str, Any]:
    """An unfitted estimator for each method, with those of the settings that it takes."""
    estimators = {name: _ESTIMATORS[name]() for name in names}
    known = sorted({argument for estimator in estimators.values() for argument in estimator.get_params()})
    for argument in settings:
        if argument not in known:
            hint = "".join(f" Did you mean {close!r}?" for close in get_close_matches(argument, known, n=1))
            subject = f"The method {names[0]} has" if len(names) == 1 else "The methods have"
            raise ValueError(f"{subject} no argument {argument!r}.{hint} There are {listed(known, most=30)}.")
    for name, estimator in estimators.items():
        arguments = {"smoothing": "auto", "random_state": 0, **settings}
        if degrees and name in _WITH_GREAT_CIRCLES:
            arguments["metric"] = "great_circle"
        if name == "shepard" and len(names) > 1:
            arguments.setdefault("power", "auto")
            if arguments.get("n_neighbors", "auto") == "auto":
                arguments["n_neighbors"] = _NEIGHBORS_OF_A_LARGE_SURVEY if rows > _MOST_SITES_WEIGHED else None
        estimator.set_params(**{key: value for key, value in arguments.items() if key in estimator.get_params()})
    return estimators


def _best_of(
    candidates: list[FittedMap],
    points: FloatArray,
    values: FloatArray,
    covariates: FloatArray,
    cells: FloatArray | None,
) -> FittedMap:
    """The candidate with the least error on held-out sites. It is not fitted yet."""
    # A row's repeats would give it away, so each site counts once, with the mean of its values.
    site_of_row = number_equal_rows(points)
    firsts = np.sort(np.unique(site_of_row, return_index=True)[1])
    if len(firsts) < 3:
        raise ValueError("The best method cannot be chosen on fewer than three sites.")
    shares = 1 / np.bincount(site_of_row)[site_of_row]
    means = np.bincount(site_of_row, values * shares).astype(np.float64)[site_of_row[firsts]]
    points, covariates = points[firsts], covariates[firsts]

    folds, gap = None, None
    if cells is not None:
        on_globe = candidates[0].degrees
        folds, gap = _folds_with_gaps(
            _in_space(points) if on_globe else points, _in_space(cells) if on_globe else cells
        )
    scores = {}
    for candidate in candidates:
        fitted = candidate._fit(points, means, covariates)
        if folds is None:
            errors = fitted.estimator.predict(None) - means
        else:
            errors = _errors_in_folds(fitted, points, means, covariates, folds)
        root_mean_square = float(np.hypot.reduce(errors) / np.sqrt(len(errors)))
        # A method that leaves a site without an answer cannot win.
        scores[candidate.method] = np.inf if np.isnan(root_mean_square) else root_mean_square
    ranking = dict(sorted(scores.items(), key=lambda entry: entry[1]))
    winner = min(candidates, key=lambda candidate: scores[candidate.method])
    return replace(winner, errors=ranking, gap=gap)


def _folds_with_gaps(points: FloatArray, cells: FloatArray) -> tuple[IntArray | None, float | None]:
    """A fold for each site, such that held-out sites lie as far from the others as the cells lie from the sites.

    This is nearest-neighbour distance matching. The sites are cut into blocks of several sizes, and the size whose
    distances best match those of the cells is kept. Returns ``None`` where leaving out one site at a time will do.
    """
    random = np.random.default_rng(0)
    sites = _as_sites(points)
    cell_gaps = sites.nearest(cells[random.permutation(len(cells))[:_SAMPLED_POINTS]], 1)[0][:, 0]
    sample = random.permutation(len(points))[:_SAMPLED_POINTS]
    site_gaps = sites.nearest_others(sample, 1)[0][:, 0]
    if cell_gaps.mean() <= _MOST_GAP_RATIO * site_gaps.mean() or len(points) < 4 * _FOLDS:
        return None, None
    centres = _spread_out(points[sample], min(len(points) // 2, _MOST_BLOCKS))
    shares = np.linspace(0.05, 0.95, 19)
    trials = []
    for count in np.unique(np.geomspace(_FOLDS, len(centres), 12).round().astype(int)):
        folds = fold_labels(_as_sites(centres[:count]).nearest(points, 1)[1][:, 0], _FOLDS, random)
        gaps = np.concatenate(
            [
                _as_sites(points[sample[kept]]).nearest(points[sample[held_out]], 1)[0][:, 0]
                for kept, held_out in folds_of(folds[sample])
            ]
        )
        mismatch = np.abs(np.quantile(gaps, shares) - np.quantile(cell_gaps, shares)).mean()
        trials.append((mismatch, folds, float(gaps.mean())))
    _, folds, gap = min(trials, key=lambda trial: trial[0])
    return folds, gap


def _spread_out(points: FloatArray, count: int) -> FloatArray:
    """Some of the points, each as far as possible from those before it. Every cluster gets one before any gets two."""
    chosen, distances = [0], np.full(len(points), np.inf)
    while len(chosen) < count:
        distances = np.minimum(distances, np.hypot.reduce(points - points[chosen[-1]], axis=1))
        chosen.append(int(distances.argmax()))
    return points[chosen]


def _errors_in_folds(
    fitted: FittedMap, points: FloatArray, values: FloatArray, covariates: FloatArray, folds: IntArray
) -> FloatArray:
    """The errors at a sample of held-out sites. What the estimator chose from all the sites stays fixed."""
    fixed = replace(fitted, estimator=clone(fitted.estimator).set_params(**_chosen_settings(fitted)))
    random, errors = np.random.default_rng(0), []
    for kept, held_out in folds_of(folds):
        asked = random.permutation(held_out)[: _SAMPLED_POINTS // _FOLDS]
        model = fixed._fit(points[kept], values[kept], covariates[kept])
        predicted = model.estimator.predict(model._inputs(points[asked]), **model._arguments(covariates[asked]))
        errors.append(predicted - values[asked])
    return np.concatenate(errors)


def _chosen_settings(fitted: FittedMap) -> dict[str, Any]:
    """The arguments that give an estimator what it chose for itself."""
    names = {
        "kriging": ("variogram", "nugget", "partial_sill", "range", "anisotropy", "target_scale", "target_shift"),
        "spline": ("epsilon", "smoothing"),
        "shepard": ("power",),
    }
    chosen = {name: getattr(fitted.estimator, f"{name}_") for name in names[fitted.method]}
    if fitted.method == "kriging":
        chosen["robust"] = bool(len(fitted.estimator.outliers_))
    return chosen


def _checked_points(X: Data) -> FloatArray:
    points = check_array(X, dtype=np.float64, input_name="X")
    if points.shape[1] != 2:
        raise ValueError(f"A map needs two columns, x and y; got {points.shape[1]}.")
    return points


def _as_sites(points: FloatArray) -> Sites:
    return Sites.of_rows(points, np.zeros(len(points)), None)


def _in_space(degrees: FloatArray) -> FloatArray:
    """(longitude, latitude) as points in space, in kilometres."""
    resolve_metric("great_circle").check(degrees[:, ::-1])
    return place_on_globe(degrees[:, ::-1])


def _middle_longitude(degrees: FloatArray) -> float:
    """The longitude amid the sites, shifted by whole turns to lie within 180° of the first site's."""
    middle = centre_on_globe(_in_space(degrees))[1]
    return float(middle + 360 * np.round((degrees[0, 0] - middle) / 360))
