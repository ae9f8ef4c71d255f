"""What the LOESS estimators share: the scales, the neighbourhood and its leave-one-out queries."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray
from nearkin._compiled.kernels import KERNEL_CODES
from nearkin.estimators.base.fitted import all_or_nothing, check_as_fitted, saved_array
from nearkin.estimators.base.lazy import LazyEstimator
from nearkin.estimators.base.validation import check_choice, check_count, check_flag, check_points, check_positive
from nearkin.learn.loess.local_polynomial import LocalFit, monomials
from nearkin.learn.loess.scales import Scales
from nearkin.learn.loess.settings import Settings
from nearkin.learn.loess.smoother import Queries, Smoother
from nearkin.search.metric import resolve_metric
from nearkin.store.snapshot import Store

# An explanation holds at most this many pairs of a query and a neighbour.
_MOST_EXPLAINED = 50_000_000


class LocalEstimator(LazyEstimator):
    """The store holds scaled points. ``_scales`` and ``_settings`` stay as ``fit`` left them."""

    span: float | str
    degree: int
    n_neighbors: int | None
    bandwidth: float | None
    kernel: str
    normalize: bool
    _scales: Scales
    _settings: Settings

    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Store the rows, and fix the scales and the span.

        Parameters
        ----------
        X : array-like of shape (rows, features)
        y : array-like of shape (rows,), or for regression (rows, outputs)
        sample_weight : array-like of shape (rows,), optional
            Multiplies each row's kernel weight. As in R, it affects neither the scales nor the neighbourhoods.
        """
        with all_or_nothing(self):
            points = check_points(self, X, reset=True)
            settings = self._checked_settings(self.get_params(), points.shape[1])
            newest = len(points) if self.max_instances is None else check_count("max_instances", self.max_instances)
            scales = Scales.of(points[-newest:], self.normalize)
            store = self._fit_store(scales.apply(points), y, sample_weight, resolve_metric())
            settings.window(len(store), scales.unit)
            if self.span == "auto" and settings.span is not None and len(store) > 2:
                settings = replace(settings, span=self._best_span(store, scales, settings))
            self._scales, self._settings, self._store = scales, settings, store
        return self

    @property
    def span_(self) -> float | None:
        """The span in use, or ``None`` if ``n_neighbors`` or ``bandwidth`` takes its place."""
        self._snapshot()
        return self._settings.span

    @property
    def scale_(self) -> FloatArray:
        """What each predictor is divided by before distances are measured."""
        self._snapshot()
        return self._scales.divisor / self._scales.unit

    def _best_span(self, store: Store, scales: Scales, settings: Settings) -> float:
        raise NotImplementedError

    def _predict_left_out(self, store: Store, settings: Settings, asked: Queries) -> AnyArray | None:
        """What a model fitted without each row says of that row, or ``None`` if only refitting can tell."""
        raise NotImplementedError

    def _checked_settings(self, params: Mapping[str, Any], features: int) -> Settings:
        """The settings that these parameters name, with a span of 1 standing in for ``"auto"``."""
        span, size, bandwidth = params["span"], params["n_neighbors"], params["bandwidth"]
        if isinstance(span, str) and span != "auto":
            raise ValueError(f"span must be a positive number or 'auto'; got {span!r}.")
        if (degree := check_count("degree", params["degree"], minimum=0)) > 3:
            raise ValueError(f"degree must be 0, 1, 2 or 3; got {degree}.")
        check_flag("normalize", params["normalize"])
        monomials(features, degree)
        by_span = size is None and bandwidth is None
        return Settings(
            span=None if not by_span else 1.0 if isinstance(span, str) else check_positive("span", span),
            n_neighbors=None if size is None else check_count("n_neighbors", size),
            bandwidth=None if bandwidth is None else check_positive("bandwidth", bandwidth),
            kernel=check_choice("kernel", params["kernel"], KERNEL_CODES),
            degree=degree,
        )

    def _check_points(self, X: Data, *, reset: bool, copy: bool = False) -> FloatArray:
        return self._scales.apply(check_points(self, X, reset=reset))

    def _smoother(self, store: Store, settings: Settings, scales: Scales, spare: int) -> Smoother:
        """With neighbourhoods sized as if ``spare`` rows were not there."""
        return Smoother(store, settings.window(len(store) - spare, scales.unit), settings.degree, self.n_jobs)

    def _left_out(self, store: Store, scales: Scales, most: int | None = None) -> Queries:
        """Stored rows as queries that ignore themselves, each in the scales of a fit without it."""
        rows = np.arange(len(store))
        asked = Queries(store.points, rows)
        if self.normalize and store.width > 1:
            asked = replace(asked, stretch=scales.stretch_without_each(store.points))
        return asked if most is None or len(rows) <= most else asked[np.random.default_rng(0).permutation(rows)[:most]]

    def _leave_one_out(self, settings: Sequence[Mapping[str, Any]]) -> Iterator[AnyArray | None]:
        store = self._snapshot().compact()
        asked = self._left_out(store, self._scales)
        for changes in settings:
            params = {**self.get_params(), **changes}
            checked = self._checked_settings(params, store.width)
            chooses = params["span"] == "auto" and checked.span is not None
            yield None if chooses or len(store) < 2 else self._predict_left_out(store, checked, asked)

    def _check_explainable(self, queries: int, smoother: Smoother) -> None:
        if queries * smoother.reached > _MOST_EXPLAINED:
            raise ValueError(
                f"Explaining {queries:,} queries with about {smoother.reached:,} neighbours each would take more than "
                f"{_MOST_EXPLAINED:,} rows. Explain fewer queries at a time."
            )

    def _neighbor_columns(self, store: Store, fit: LocalFit) -> tuple[IntArray, dict[str, AnyArray], FloatArray]:
        """The fit's entries in the order (query, distance, row): their rows, first columns and weights."""
        order = np.lexsort((fit.rows, fit.distances, fit.owners))
        rows, distances = fit.rows[order], fit.distances[order] * self._scales.unit
        columns = {"query": fit.owners, "id": store.take("ids", rows), "distance": distances}
        return rows, columns, fit.influence[order]

    def _export(self) -> dict[str, Any]:
        scales, params = self._scales, {**self.get_params(), "span": self._settings.span or 1.0}
        check_as_fitted(self, self._checked_settings(params, len(scales.centre)) == self._settings)
        return {
            **super()._export(),
            "centre": scales.centre,
            "divisor": scales.divisor,
            "unit": scales.unit,
            "span": self._settings.span,
        }

    def _restore(self, state: Mapping[str, Any]) -> None:
        super()._restore(state)
        store = self._store
        if store.is_sparse or store.points.dtype != np.float64 or store.metric.export() != resolve_metric().export():
            raise ValueError("The stored points must be dense, float64 and Euclidean.")
        centre, divisor = (saved_array(state, name, store.width) for name in ("centre", "divisor"))
        if not (divisor > 0).all():
            raise ValueError(f"There must be a positive divisor for each of {store.width} predictors.")
        self._scales = Scales(centre, divisor, check_positive("unit", state["unit"]))
        self._settings = self._checked_settings({**self.get_params(), "span": state["span"]}, store.width)
