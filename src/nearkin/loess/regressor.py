"""Locally weighted regression."""

import math
from dataclasses import replace
from typing import Literal, overload

import numpy as np
from sklearn.base import MultiOutputMixin

from nearkin._arrays import AnyArray, Data, FloatArray
from nearkin._errors import warn_caller
from nearkin.base.contract import Setting
from nearkin.base.explanation import Explanation, target_columns
from nearkin.base.targets import Regressor
from nearkin.base.validation import check_choice, check_count, check_level, check_positive, check_row_weights
from nearkin.linear.solver import t_interval
from nearkin.loess.base import LocalEstimator
from nearkin.loess.local_polynomial import Want
from nearkin.loess.model import Loess
from nearkin.loess.scales import Scales, unscaled
from nearkin.loess.settings import SCORED_ROWS, SCORED_ROWS_ON_A_LINE, Settings, best_regression_span
from nearkin.loess.sliding import can_slide
from nearkin.loess.smoother import Queries, Smoother
from nearkin.loess.surface import MOST_FEATURES
from nearkin.store.snapshot import Store


class LoessRegressor(MultiOutputMixin, Regressor, LocalEstimator):
    """Fit a weighted polynomial round each query. The defaults give R's ``loess(surface="direct")``.

    Parameters
    ----------
    span : float or "auto", default=0.75
        The share of the rows in each neighbourhood. Above 1, all rows, with the bandwidth widened by sqrt(span).
        ``"auto"`` chooses it by leave-one-out. It is not used if ``n_neighbors`` or ``bandwidth`` is given.
    degree : {0, 1, 2, 3}, default=2
        The degree of the polynomial, with cross terms. Terms that a neighbourhood cannot support are dropped.
    n_neighbors : int, optional
        The number of rows in each neighbourhood.
    bandwidth : float, optional
        A fixed bandwidth, in units of ``scale_``, instead of the distance to the neighbourhood's last row. Without
        ``n_neighbors`` the kernel weighs all rows, and a query that it leaves with none is predicted as NaN.
        For a predictor of dates, give a ``timedelta`` or text such as ``"60D"``.
    kernel : {"tricube", "gaussian", "epanechnikov", "biweight", "triangular", "uniform"}, default="tricube"
        How weight falls with distance.
    robust_iterations : int, default=0
        How many times the fit is repeated with outliers weighted down. R's ``family="symmetric"`` is 3.
    normalize : bool, default=True
        With several predictors, divide each by its standard deviation, taken without a tenth of the rows at each end.
    surface : {"direct", "interpolate"}, default="direct"
        ``"interpolate"`` fits on a grid and interpolates. It is for many rows of at most three predictors.
    tolerance : float, default=0.001
        How far an interpolated value may be from the exact one, in standard deviations of the target.
    max_instances : int, optional
        Keep only this many of the newest rows.
    n_jobs : int, optional
        Threads to use; by default, every core.

    Attributes
    ----------
    span_, scale_, residual_scale_, trace_hat_, df_, robustness_weights_
        Described below. The last four are computed on first use, and again after ``add`` or ``remove``.

    Examples
    --------
    >>> import numpy as np
    >>> from nearkin import LoessRegressor
    >>> x = np.arange(15.0)
    >>> model = LoessRegressor().fit(x[:, None], x**2 + (-1) ** x)
    >>> model.predict([[7.5]]).round(1)
    array([56.2])
    >>> model.predict_interval([[7.5]], level=0.95, kind="confidence").round(1)
    array([[54.9, 57.6]])
    """

    __module__ = "nearkin"

    # Leave-one-out can try many values of these parameters without fitting again.
    _swept = frozenset({"span", "degree", "n_neighbors", "bandwidth", "kernel"})

    def __init__(
        self,
        span: float | str = 0.75,
        degree: int = 2,
        *,
        n_neighbors: int | None = None,
        bandwidth: float | None = None,
        kernel: str = "tricube",
        robust_iterations: int = 0,
        normalize: bool = True,
        surface: str = "direct",
        tolerance: float = 0.001,
        max_instances: int | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.span = span
        self.degree = degree
        self.n_neighbors = n_neighbors
        self.bandwidth = bandwidth
        self.kernel = kernel
        self.robust_iterations = robust_iterations
        self.normalize = normalize
        self.surface = surface
        self.tolerance = tolerance
        self.max_instances = max_instances
        self.n_jobs = n_jobs

    @overload
    def predict(self, X: Data, return_std: Literal[False] = False, among: Data = None) -> FloatArray: ...

    @overload
    def predict(self, X: Data, return_std: Literal[True], among: Data = None) -> tuple[FloatArray, FloatArray]: ...

    def predict(self, X: Data, return_std: bool = False, among: Data = None) -> FloatArray | tuple[FloatArray, ...]:
        """The fitted value at each query, of shape (queries,) or (queries, outputs).

        Parameters
        ----------
        X : array-like of shape (queries, features), or None
            ``None`` predicts each stored row without it and its group.
        return_std : bool, default=False
            Also give each value's standard error (R's ``se.fit``), in the same shape.
        among : array-like of ids, or boolean mask in the order of ``ids_``, optional
            The only rows that may answer. The scales and the span stay as they are.
        """
        if X is None and among is None and not return_std:
            return self._target.decode(self._each_left_out())
        model, queries = self._model_and_queries(X, among)
        if not return_std:
            return self._target.decode(_answers(model.smoother, model.predict(queries)))
        predictions, errors = (_answers(model.smoother, each) for each in _predict_with_error(model, queries))
        return self._target.decode(predictions), self._target.decode_differences(errors)

    def predict_interval(
        self, X: Data, level: float = 0.9, kind: str = "prediction", sample_weight: Data = None
    ) -> FloatArray:
        """Lower and upper ends of pointwise t intervals, of shape (queries, 2) or (queries, outputs, 2).

        They are NaN, with a warning, where too few rows are in reach to show the slope between them and the query.

        Parameters
        ----------
        X : array-like of shape (queries, features)
        level : float, default=0.9
            The share of cases that the intervals are meant to cover.
        kind : {"prediction", "confidence"}, default="prediction"
            Whether to cover a new observation or the underlying curve.
        sample_weight : array-like of shape (queries,), optional
            The new observations' weights, 1 by default. A row's noise has variance ``residual_scale_**2 / weight``.
        """
        model, queries = self._model_and_queries(X)
        level = check_level(level)
        check_choice("kind", kind, ("prediction", "confidence"))
        weights = check_row_weights(sample_weight, len(queries))
        exponents = model.smoother.store.learned.targets
        centres, errors = (unscaled(each, exponents) for each in _predict_with_error(model, queries))
        if kind == "prediction":
            noise = _noise(model)
            if weights is not None:
                with np.errstate(divide="ignore"):
                    noise = noise / np.sqrt(weights)[:, None]
            errors = np.hypot(errors, noise)
        return self._target.decode(_shaped(model.smoother, t_interval(centres, errors, model.df, level)))

    def gradient(self, X: Data) -> FloatArray:
        """The local polynomial's slopes at each query, of shape (queries, features) or (queries, outputs, features).

        They are in the units of the data. Along a direction in which a neighbourhood does not vary, the slope is 0.

        Parameters
        ----------
        X : array-like of shape (queries, features)
        """
        store, queries = self._store_and_queries(X, None)
        model = self._model(store)
        # The divisors' powers of two are undone together with the targets', so that no step overflows needlessly.
        fractions, exponents = np.frexp(store.learned.divisor)
        slopes = np.concatenate([fit.gradients for fit in model.evaluate(queries, Want.GRADIENTS)], axis=1) / fractions
        target_exponents = model.smoother.store.learned.targets.reshape(-1, 1)
        return _shaped(model.smoother, unscaled(slopes, target_exponents + exponents))

    def explain(self, X: Data, among: Data = None) -> Explanation:
        """The rows behind each prediction, which is the sum of ``weight`` x ``target``. Weights may be negative.

        With robust passes each of several outputs has its own weights, and a column ``output`` tells them apart.

        Parameters
        ----------
        X, among
            As for ``predict``.
        """
        store, queries = self._store_and_queries(X, among)
        model = self._model(store)
        self._check_explainable(len(queries), model.smoother)
        fits, parts = model.evaluate(queries, Want.INFLUENCE), []
        for output, fit in enumerate(fits):
            rows, columns, weights = self._neighbor_columns(store, fit)
            targets = store.take("targets", rows)
            if len(fits) > 1:
                columns["output"], targets = np.full(len(rows), output), targets[:, output]
            parts.append({**columns, **target_columns(targets), "weight": weights})
        order = np.argsort(np.concatenate([part["query"] for part in parts]), kind="stable")
        columns = {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}
        predictions = _answers(model.smoother, np.hstack([fit.values for fit in fits]))
        return self._target.decode_explanation(Explanation(columns, predictions))

    @property
    def residual_scale_(self) -> float | FloatArray:
        """The estimated standard deviation of the noise in a row of weight 1; an array if there are several outputs."""
        model = self._model()
        return _shaped(model.smoother, _noise(model))[0].copy()

    @property
    def trace_hat_(self) -> float:
        """The trace of the matrix that maps targets to fitted values: about how many parameters the fit spends."""
        return self._model().trace

    @property
    def df_(self) -> float:
        """The degrees of freedom of the intervals' t distribution. Above 3,000 rows it is a close estimate."""
        return self._model().df

    @property
    def robustness_weights_(self) -> FloatArray:
        """Each stored row's robustness weight, in the shape of the targets: 0 for an outlier, and at most 1."""
        model = self._model()
        return _shaped(model.smoother, model.robustness)

    def __dir__(self) -> list[str]:
        """Leave the statistics out. A notebook's display reads every listed attribute, and these can take minutes."""
        costly = {"residual_scale_", "trace_hat_", "df_", "robustness_weights_"}
        return [name for name in object.__dir__(self) if name not in costly and hasattr(self, name)]

    def _weighted_neighbors(self, query: Data) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The points and targets in one query's local fit, and their kernel, row and robustness weights multiplied."""
        store, point = self._store_and_queries(query, None)
        model = self._model(store)
        # At degree 0, a row's influence is simply its share of the weight.
        fit = replace(model.smoother, degree=0, robustness=model.robustness[:, 0]).evaluate(point, Want.INFLUENCE)
        points = store.take_points(fit.rows) * store.learned.divisor + store.learned.centre
        return points, store.take("targets", fit.rows), fit.influence

    def _model(self, store: Store[Scales] | None = None) -> Loess:
        """The fit to a store's rows, cached in that store.

        Its smoother holds a second snapshot of the rows. ``store.learned`` is the predictors' ``Scales``, whereas
        ``model.smoother.store.learned`` is the ``Exponents`` of two that targets and weights were multiplied by.
        """
        store, settings = store or self._snapshot(), self._settings
        return store.cached(
            ("loess", self.n_jobs),
            lambda: Loess(self._smoother(store, settings, n_left_out=0), settings.passes, settings.tolerance),
        )

    def _model_and_queries(self, X: Data, among: Data = None) -> tuple[Loess, FloatArray]:
        store, queries = self._store_and_queries(X, among)
        return self._model(store), queries

    def _checked_settings(self, params: Setting, features: int) -> Settings:
        interpolates = check_choice("surface", params["surface"], ("direct", "interpolate")) == "interpolate"
        if interpolates and features > MOST_FEATURES:
            raise ValueError(f"surface='interpolate' takes at most {MOST_FEATURES} predictors; X has {features}.")
        tolerance = check_positive("tolerance", params["tolerance"])
        return replace(
            super()._checked_settings(params, features),
            passes=check_count("robust_iterations", params["robust_iterations"], minimum=0),
            tolerance=tolerance if interpolates else None,
        )

    def _best_span(self, store: Store[Scales], settings: Settings) -> float:
        smoother = self._smoother(store, settings, n_left_out=0)
        most = SCORED_ROWS_ON_A_LINE if can_slide(smoother.window, store.width, Want.VALUES) else SCORED_ROWS
        return best_regression_span(smoother, settings, self._left_out(store, most))

    def _predict_left_out(self, store: Store[Scales], settings: Settings, queries: Queries) -> AnyArray | None:
        if settings.passes:  # Every other row's robustness weight depends on the row that is left out.
            return None
        smoother = self._smoother(store, settings, n_left_out=1)
        return _answers(smoother, smoother.evaluate(queries).values)


def _shaped(smoother: Smoother, values: FloatArray) -> FloatArray:
    """The values without their axis of outputs, if the targets had no such axis."""
    return values if smoother.store.target_shape else values[:, 0]


def _answers(smoother: Smoother, values: FloatArray) -> FloatArray:
    """The values in the shape and the units of the user's targets."""
    return _shaped(smoother, unscaled(values, smoother.store.learned.targets))


def _noise(model: Loess) -> FloatArray:
    """The standard deviation of the noise in a row of weight 1, of shape (1, outputs)."""
    exponents = model.smoother.store.learned
    # The residuals were multiplied by the square roots of the weights, which halves the weights' exponent.
    return unscaled(model.residual_scale[None], exponents.targets + exponents.weights // 2)


def _predict_with_error(model: Loess, queries: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Predictions and their standard errors, with a warning that says why if any error is NaN."""
    predictions, errors = model.predict_with_error(queries)
    unknown = np.flatnonzero(np.isnan(errors).any(axis=1))
    if math.isnan(model.residual_df):
        warn_caller(
            "The fit passes through every row, so the noise cannot be estimated and standard errors are NaN. "
            "Widen the neighbourhood or lower the degree.",
            UserWarning,
        )
    elif len(unknown):
        warn_caller(
            f"At {len(unknown):,} of {len(queries):,} queries, too few rows are in reach to show how the target "
            "changes there, so they get no standard error or band. A wider span or bandwidth reaches more rows.",
            UserWarning,
        )
    return predictions, errors
