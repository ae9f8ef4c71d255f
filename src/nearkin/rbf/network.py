"""The RBF network regressor, and what it shares with the classifier: arguments, hidden layer and saved state."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, MultiOutputMixin, TransformerMixin, clone
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, State
from nearkin._errors import warn_caller
from nearkin.base.contract import Setting
from nearkin.base.eager import (
    check_answers,
    check_coefficients,
    check_explained,
    check_finite_distances,
    explain_sum,
    unless_auto,
    weighted_rows,
    weights_or_ones,
)
from nearkin.base.explanation import Explanation
from nearkin.base.fitted import fitting, saved_array
from nearkin.base.targets import Regressor
from nearkin.base.validation import (
    check_choice,
    check_count,
    check_finite,
    check_flag,
    check_jobs,
    check_points,
    check_positive,
    check_targets,
)
from nearkin.linear.solver import binary_exponents, mean_and_spread
from nearkin.rbf.network_training import (
    PLACEMENTS,
    TUNED_WIDTHS,
    WIDTH_RULES,
    Loss,
    NetworkOptions,
    OutputLayer,
    Rows,
    ridge_path,
    train,
)
from nearkin.rbf.units import GaussianUnits, map_blocks
from nearkin.storage.pickling import HasState

MOST_UNITS = 10_000


class RBFNetwork(MultiOutputMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin, HasState, BaseEstimator):
    """A layer of Gaussian units and a linear output layer."""

    coef_: FloatArray
    intercept_: float | FloatArray
    _swept = frozenset({"width", "alpha"})

    def __init__(
        self,
        n_centers: int | str = "auto",
        *,
        centers: Data = "kmeans",
        width: ArrayLike = "auto",
        alpha: float | str = "auto",
        normalize: bool = False,
        standardize: bool | str = "auto",
        refine_iterations: int = 0,
        random_state: int | np.random.RandomState | np.random.Generator | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_centers = n_centers
        self.centers = centers
        self.width = width
        self.alpha = alpha
        self.normalize = normalize
        self.standardize = standardize
        self.refine_iterations = refine_iterations
        self.random_state = random_state
        self.n_jobs = n_jobs

    def transform(self, X: Data) -> FloatArray:
        """The units' activations, of shape (queries, units).

        Parameters
        ----------
        X : array or table of shape (queries, columns)
        """
        points = self._queries(X)
        return self._units.activations(points, self.n_jobs)

    @property
    def _n_features_out(self) -> int:
        return len(self.widths_)

    def _queries(self, X: Data) -> FloatArray:
        check_is_fitted(self)
        return check_points(self, X, reset=False)

    def _outputs(self, X: Data) -> FloatArray:
        """The output layer's values, of shape (queries, outputs)."""
        points, slopes = self._queries(X), np.atleast_2d(self.coef_).T
        sums = map_blocks(lambda block: self._units.activations(block) @ slopes, points, len(slopes), self.n_jobs)
        return check_answers(sums + self.intercept_)

    def _explain(self, X: Data, predictions: AnyArray, scores: IntArray, total: str) -> Explanation:
        """``scores`` says which rows of the output layer to explain, in a shape that broadcasts to (queries, any)."""
        points = self._queries(X)
        check_explained(len(points), len(self.widths_) * scores.shape[-1])
        return explain_sum(
            predictions,
            constants=np.atleast_1d(self.intercept_)[scores],
            ids=np.arange(len(self.widths_)),
            distances=self._units.distances(points),
            values=self._units.activations(points),
            weights=np.atleast_2d(self.coef_)[scores].swapaxes(-1, -2),
            note=f"The contributions, value x weight, add up to {total}. Id -1 is the intercept.",
        )

    def _train(self, given: Rows, loss: Loss | None = None) -> tuple[OutputLayer, Rows]:
        """Set the hidden layer's attributes, and return the output layer with the distinct rows that it fits."""
        random = self.random_state
        if not isinstance(random, np.random.Generator):
            random = np.random.default_rng(check_random_state(random).randint(2**31 - 1))
        points = check_finite_distances(given.all_points)
        # Dividing by a power of two keeps sums of the weights finite, and rounds nothing.
        weight_unit = 2.0 ** int(binary_exponents(given.weights) - 1)
        rows, sites = replace(given, weights=given.weights / weight_unit).distinct(random)
        layer = train(rows, sites, self._options(points, len(sites), weight_unit, loss), random)
        self._adopt(layer.units, layer.alpha * weight_unit)
        return layer, rows

    def _adopt(self, units: GaussianUnits, alpha: float) -> None:
        self._units, self.alpha_ = units, alpha
        self.centers_, self.widths_, self.scales_ = units.centers, units.widths, units.scales

    def _options(self, points: FloatArray, sites: int, weight_unit: float, loss: Loss | None) -> NetworkOptions:
        check_jobs(self.n_jobs)
        centers, count = self._checked_centers(points, sites)
        alpha = unless_auto("alpha", self.alpha, check_positive, allow_zero=True)
        return NetworkOptions(
            count,
            centers,
            width=self._checked_width(centers, count),
            alpha=None if alpha is None else alpha / weight_unit,
            normalize=check_flag("normalize", self.normalize),
            standardize=unless_auto("standardize", self.standardize, check_flag),
            refine_iterations=check_count("refine_iterations", self.refine_iterations, minimum=0),
            n_jobs=self.n_jobs,
            loss=loss,
        )

    def _checked_centers(self, points: FloatArray, sites: int) -> tuple[str | FloatArray, int | None]:
        count = unless_auto("n_centers", self.n_centers, check_count)
        if isinstance(self.centers, str):
            centers: str | FloatArray = check_choice("centers", self.centers, PLACEMENTS)
        else:
            centers = np.array(self.centers, dtype=np.float64, order="C")
            if centers.shape[1:] != points.shape[1:] or not len(centers) or count not in (None, len(centers)):
                raise ValueError(
                    f"centers must have shape ({count or 'units'}, {points.shape[1]}); got {centers.shape}."
                )
            check_finite(centers, "centers")
            count = len(centers)
        if count and count > MOST_UNITS:
            raise ValueError(f"A network can have at most {MOST_UNITS:,} units; got {count:,}.")
        if count and count > sites and isinstance(centers, str) and centers != "grid":
            if count > len(points):
                raise ValueError(f"n_centers={count} exceeds the number of rows, n_samples={len(points)}.")
            warn_caller(f"X has only {sites} distinct rows, so n_centers={count} is lowered to that.", UserWarning)
            count = sites
        return centers, count

    def _checked_width(self, centers: str | FloatArray, count: int | None) -> str | float | FloatArray:
        if isinstance(self.width, str):
            if self.width == "em" and not (isinstance(centers, str) and centers == "em"):
                raise ValueError("width='em' needs centers='em'.")
            return check_choice("width", self.width, WIDTH_RULES)
        if np.ndim(self.width) == 0:
            return check_positive("width", self.width)
        widths = np.asarray(self.width)
        if widths.shape != (count,):
            raise ValueError(f"width has shape {widths.shape}, but needs one value per unit ({count or 'auto'}).")
        return np.array([check_positive(f"width[{unit}]", value) for unit, value in enumerate(widths.tolist())])

    def _export(self) -> dict[str, Any]:
        return {
            "centers": self.centers_,
            "widths": self.widths_,
            "scales": self.scales_,
            "normalize": self._units.normalize,
            "alpha": self.alpha_,
            "coefficients": self.coef_,
            "intercept": self.intercept_,
        }

    def _restore_layers(self, state: State, outputs: tuple[int, ...]) -> None:
        """``outputs`` is the shape that the intercept must have."""
        centers = saved_array(state, "centers", None, getattr(self, "n_features_in_", None))
        widths, scales = saved_array(state, "widths", len(centers)), saved_array(state, "scales", centers.shape[1])
        if not (centers.size and (widths > 0).all() and (scales > 0).all()):
            raise ValueError("A saved network needs at least one unit, and positive widths and scales.")
        self.coef_ = saved_array(state, "coefficients", *outputs, len(centers))
        intercept = saved_array(state, "intercept", *outputs)
        self.intercept_ = intercept if outputs else float(intercept)
        units = GaussianUnits(centers, widths, scales, bool(state["normalize"]))
        self._adopt(units, float(saved_array(state, "alpha")))


def held_out_outputs(
    fitted: RBFNetwork, settings: Sequence[Setting], y: Data, rows: Rows
) -> Iterator[FloatArray | None]:
    """For each setting, each row's outputs from an output layer fitted without it. The units stay as they are.

    Units that were fitted to the targets would give the rows away, so for those ``None`` asks for refits.
    """
    models = [clone(fitted).set_params(**setting) for setting in settings]
    alphas = [unless_auto("alpha", model.alpha, check_positive, allow_zero=True) for model in models]
    layers: dict[tuple[str, float | str | None], OutputLayer] = {}
    for model, alpha in zip(models, alphas, strict=True):
        if model.refine_iterations or (isinstance(model.centers, str) and model.centers == "greedy"):
            yield None
            continue
        if not (isinstance(model.width, str) or isinstance(fitted.width, str)):
            model.set_params(centers=fitted.centers_, n_centers="auto")
        # One ridge path serves every alpha, unless alpha has a say in the widths or is itself to be chosen.
        needs_own_path = alpha is None or (isinstance(model.width, str) and model.width in TUNED_WIDTHS)
        key = str(np.asarray(model.width).tolist()), alpha if needs_own_path else "any"
        if key not in layers:
            units = model.fit(rows.all_points, y, rows.weights)._units
            weakest = min(each for each in (*alphas, model.alpha_) if each is not None)
            layers[key] = OutputLayer(units, ridge_path(rows, units, weakest, 1), model.alpha_, np.nan)
        layer = layers[key] if alpha is None else replace(layers[key], alpha=alpha)
        outputs, is_guess = layer.leave_one_out(rows, fitted.n_jobs)
        yield None if is_guess.any() else outputs


class RBFNetworkRegressor(Regressor, RBFNetwork):
    """A radial basis function network, which by default chooses its own size, widths and ridge.

    It predicts intercept + the sum of coef[u] x exp(-d(centers[u], x)² / 2 widths[u]²).

    Parameters
    ----------
    n_centers : int or "auto", default="auto"
        The number of units, at most 10,000. "auto" takes 6 sqrt(rows), kept between 200 and 1,000 and within the
        number of distinct rows; "greedy" may then stop earlier.
    centers : {"kmeans", "grid", "instances", "em", "greedy"} or array of shape (units, columns), default="kmeans"
        Cluster means; points spread evenly over the data's box; random training rows; the means of a Gaussian mixture;
        training rows chosen one by one by orthogonal least squares; or your own.
    width : {"auto", "shared", "per_unit", "spacing", "em"}, float or array of shape (units,), default="auto"
        The units' sigma. "spacing" is each centre's distance to the two nearest others, and "em" is the mixture's
        standard deviations. Leave-one-out chooses one width for "shared", and a multiple of the spacing (or of the
        mixture's deviations) for "per_unit"; "auto" takes the better of those two.
    alpha : float or "auto", default="auto"
        Ridge strength. "auto" chooses it by leave-one-out.
    normalize : bool, default=False
        Divide the activations at each point by their sum.
    standardize : bool or "auto", default="auto"
        Measure distances, and so widths, in each column's standard deviations. "auto" does so where it predicts
        clearly better, the columns' spreads differ more than threefold, and centres and widths are left to the model.
    refine_iterations : int, default=0
        Most gradient steps (L-BFGS) on the centres and widths. Steps are kept only if they help on held-out rows.
    random_state : int, RandomState, Generator or None, default=None
    n_jobs : int, default=None
        Threads for the activations; ``None`` means every core. Matrix products follow NumPy's own setting.

    Attributes
    ----------
    centers_ : ndarray of shape (units, columns)
    widths_ : ndarray of shape (units,)
    scales_ : ndarray of shape (columns,)
        What each column is divided by in distances; all 1 unless standardised.
    alpha_ : float
    coef_ : ndarray of shape (units,) or (outputs, units)
    intercept_ : float or ndarray of shape (outputs,)

    Examples
    --------
    >>> import numpy as np
    >>> from nearkin import RBFNetworkRegressor
    >>> x = np.linspace(0, 6, 50)
    >>> model = RBFNetworkRegressor(10, random_state=0).fit(x[:, None], np.sin(x))
    >>> model.predict([[np.pi / 2], [4.0]]).round(2)
    array([ 1.  , -0.76])
    """

    __module__ = "nearkin"

    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Place and size the units, then fit their coefficients.

        Parameters
        ----------
        X : array or table of shape (rows, columns)
        y : array of shape (rows,) or (rows, outputs)
        sample_weight : array of shape (rows,), optional
            A row of weight 3 counts as three copies of it.
        """
        with fitting(self, X, y):
            points = check_points(self, X, reset=True)
            points, targets, weights = weighted_rows(sample_weight, points, check_targets(self, y, len(points)))
            rows, offsets, spreads = _standardised_rows(points, targets, weights)
            layer, _ = self._train(rows)
            slopes, intercepts = layer.path.solve(layer.alpha)
            with np.errstate(over="ignore"):
                slopes, intercepts = (slopes * spreads).T.copy(), offsets + intercepts * spreads
            check_coefficients(slopes, intercepts)
            if targets.ndim == 1:
                self.coef_, self.intercept_ = slopes[0], float(intercepts[0])
            else:
                self.coef_, self.intercept_ = slopes, intercepts
        return self

    def predict(self, X: Data) -> FloatArray:
        """The network's outputs, of shape (queries,) or (queries, outputs).

        Parameters
        ----------
        X : array or table of shape (queries, columns)
        """
        return self._target.decode(self._predictions(X))

    def explain(self, X: Data) -> Explanation:
        """Each unit's ``id``, ``distance``, activation as ``value``, coefficient as ``weight``, and ``contribution``.

        Id -1 is the intercept. The contributions add up to the prediction.

        Parameters
        ----------
        X : array or table of shape (queries, columns)
        """
        explanation = self._explain(X, self._predictions(X), np.arange(np.size(self.intercept_)), "the prediction")
        return self._target.decode_explanation(explanation)

    def _predictions(self, X: Data) -> FloatArray:
        outputs = self._outputs(X)
        return outputs[:, 0] if self.coef_.ndim == 1 else outputs

    def _leave_one_out(
        self, settings: Sequence[Setting], X: Data, y: Data, sample_weight: Data = None
    ) -> Iterator[FloatArray | None]:
        points = self._queries(X)
        targets, weights = check_targets(self, y, len(points)), weights_or_ones(sample_weight, len(points))
        rows, offsets, spreads = _standardised_rows(points, targets, weights)
        for outputs in held_out_outputs(self, settings, y, rows):
            yield None if outputs is None else (offsets + outputs * spreads).reshape(targets.shape)

    def _restore(self, state: State) -> None:
        self._restore_layers(state, np.shape(state["intercept"])[:1])


def _standardised_rows(
    points: FloatArray, targets: FloatArray, weights: FloatArray
) -> tuple[Rows, FloatArray, FloatArray]:
    """The rows, with the offsets and divisors that give every output the same say in the choice of widths and ridge."""
    table = targets.reshape(len(targets), -1)
    offsets, spreads = mean_and_spread(table, weights)
    spreads = np.where(spreads > 0, spreads, np.maximum(np.abs(offsets), 1e-300))

    def standardise(values: FloatArray) -> FloatArray:
        return (values / 2 - offsets / 2) / spreads * 2  # The difference of halves cannot overflow.

    return Rows.as_given(points, table, weights, standardise), offsets, spreads
