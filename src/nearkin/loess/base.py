"""What the LOESS estimators share: the scales, the neighbourhood and its leave-one-out queries."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, State
from nearkin._compiled.kernels import KERNEL_CODES
from nearkin.base.contract import Setting, Sharding
from nearkin.base.conversion import span_in_seconds
from nearkin.base.copies import with_copies_merged
from nearkin.base.fitted import saved_array, to_state
from nearkin.base.lazy import LazyEstimator
from nearkin.base.validation import (
    check_choice,
    check_count,
    check_distance,
    check_flag,
    check_points,
    check_positive,
    refuse_bare_number_among_dates,
)
from nearkin.loess.local_polynomial import LocalFit, monomials
from nearkin.loess.scales import Scales, in_range
from nearkin.loess.settings import Settings
from nearkin.loess.smoother import Queries, Smoother
from nearkin.search.choice import IndexChoice
from nearkin.search.metric import resolve_metric
from nearkin.store.snapshot import Batch, Store

_SETTING_KEYS = ("span", "n_neighbors", "bandwidth", "kernel", "degree", "robust_iterations", "tolerance", "alpha")
# An explanation holds at most this many pairs of a query and a neighbour.
_MOST_EXPLAINED = 50_000_000


class LocalEstimator(LazyEstimator):
    """The base of the LOESS estimators. Their store holds the scaled rows, and the scales as its ``learned``.

    The scales and ``_settings`` stay as ``fit`` left them, whatever rows are added or removed.
    """

    span: float | str
    degree: int
    n_neighbors: int | None
    bandwidth: float | None
    kernel: str
    normalize: bool
    _settings: Settings

    @property
    def span_(self) -> float | None:
        """The span in use, or ``None`` if ``n_neighbors`` or ``bandwidth`` takes its place."""
        self._snapshot()
        return self._settings.span

    @property
    def scale_(self) -> FloatArray:
        """What each predictor is divided by before distances are measured."""
        scales = self._snapshot().learned
        return scales.divisor / scales.unit

    def _sharding(self) -> Sharding:
        if self.n_neighbors is None:
            raise ValueError("Sharded LOESS needs n_neighbors: a span or a bandwidth reaches a share of all the rows.")
        # Any other value needs all the rows at once. Where a bandwidth reaches none, a classifier counts them all.
        required: Setting = {"robust_iterations": 0, "surface": "direct"}
        if is_classifier(self):
            required = {"bandwidth": None}
        return Sharding(IndexChoice(), loess_neighbors=self.n_neighbors, normalize=self.normalize, required=required)

    def _first_store(self, batch: Batch) -> Store[Scales]:
        kept = batch.points[-self.max_instances :] if self.max_instances else batch.points
        scales = Scales.of(kept, self.normalize)
        return Store(batch._replace(points=scales.apply(batch.points)), resolve_metric(), learned=scales)

    def _check_points(self, X: Data, *, reset: bool, copy: bool = False) -> FloatArray:
        return check_points(self, X, reset=reset)  # Scaling makes the copy.

    def _adopt(self, store: Store[Scales]) -> None:
        settings = self._checked_settings(self.get_params(), store.width)
        refuse_bare_number_among_dates(self, "bandwidth", self.bandwidth)
        settings.window(len(store), store.learned.unit)  # This refuses a neighbourhood that the rows cannot fill.
        if self.span == "auto" and settings.span is not None:
            # A copy of a row would predict it perfectly, and so favour the smallest span.
            distinct = with_copies_merged(store)
            if len(distinct) > 2:
                settings = replace(settings, span=self._best_span(distinct, settings))
        self._settings, self._store = settings, store

    def _best_span(self, store: Store[Scales], settings: Settings) -> float:
        raise NotImplementedError

    def _predict_left_out(self, store: Store[Scales], settings: Settings, queries: Queries) -> AnyArray | None:
        """What a model fitted without each row says of that row, or ``None`` if only refitting can tell."""
        raise NotImplementedError

    def _checked_settings(self, params: Setting, features: int) -> Settings:
        """The settings that these parameters name, with a span of 1 standing in for ``"auto"``."""
        span, size, bandwidth = params["span"], params["n_neighbors"], params["bandwidth"]
        if isinstance(span, str) and span != "auto":
            raise ValueError(f"span must be a positive number or 'auto'; got {span!r}.")
        if (degree := check_count("degree", params["degree"], minimum=0)) > 3:
            raise ValueError(f"degree must be 0, 1, 2 or 3; got {degree}.")
        if check_flag("normalize", params["normalize"]) and features > 1 and span_in_seconds(bandwidth):
            raise ValueError("A bandwidth in time needs one predictor, or normalize=False, since several are scaled.")
        monomials(features, degree)  # This refuses a polynomial with too many terms.
        if size is not None or bandwidth is not None:
            span = None
        elif span == "auto":
            span = 1.0
        else:
            span = check_positive("span", span)
        return Settings(
            span=span,
            n_neighbors=None if size is None else check_count("n_neighbors", size),
            bandwidth=None if bandwidth is None else check_distance("bandwidth", bandwidth),
            kernel=check_choice("kernel", params["kernel"], KERNEL_CODES),
            degree=degree,
        )

    def _points(self, X: Data, store: Store[Scales], *, copy: bool = False) -> FloatArray:
        return store.learned.apply(super()._points(X, store))

    def _store_and_queries(self, X: Data, among: Data) -> tuple[Store[Scales], FloatArray]:
        """The rows that may answer, and the scaled queries."""
        if X is None:
            raise ValueError("X must be given. Only plain predictions, without among, are made by leave-one-out.")
        lookup = self._lookup(X, among)
        return lookup.store, lookup.points()

    def _each_left_out(self) -> AnyArray:
        store = self._snapshot().compact()
        if len(store) < 2:
            raise ValueError("Leave-one-out needs at least 2 stored rows.")
        if (answers := self._predict_left_out(store, self._settings, self._left_out(store))) is None:
            raise ValueError("With robust_iterations, leave-one-out needs a fit for each row. Use LeaveOneOutSearch.")
        return answers

    def _smoother(self, store: Store[Scales], settings: Settings, n_left_out: int) -> Smoother:
        """A smoother whose neighbourhoods are sized for a store with ``n_left_out`` fewer rows."""
        # A store that `among` has narrowed may hold fewer rows than were asked for.
        if store.origins is not None and settings.n_neighbors:
            settings = replace(settings, n_neighbors=min(settings.n_neighbors, len(store)))
        windows = partial(settings.window, unit=store.learned.unit)
        # The smoother is cached in the store, so it gets a second snapshot. A cycle would keep old stores in memory.
        rescaled = store.cached("in range", lambda: in_range(store))
        return Smoother(rescaled, windows(len(store) - n_left_out), settings.degree, self.n_jobs, windows=windows)

    def _left_out(self, store: Store[Scales], most: int | None = None) -> Queries:
        """The stored rows, or a sample of ``most`` of them, as queries that each leave their own row out.

        Each is measured in the scales of a fit without it. With groups, the fitted scales serve for all.
        """
        rows = np.arange(len(store))
        queries = Queries(store.points, rows)
        if self.normalize and store.width > 1 and not store.has_groups:
            queries = replace(queries, stretch=store.learned.stretch_without_each(store.points))
        if most is None or len(rows) <= most:
            return queries
        return queries[np.random.default_rng(0).permutation(rows)[:most]]

    def _leave_one_out(self, settings: Sequence[Setting], *_: Data) -> Iterator[AnyArray | None]:
        store = self._snapshot().compact()
        queries = self._left_out(store)
        for changes in settings:
            params = {**self.get_params(), **changes}
            checked = self._checked_settings(params, store.width)
            refuse_bare_number_among_dates(self, "bandwidth", params["bandwidth"])
            # An automatic span depends on the row that is left out, so only refitting can tell.
            has_automatic_span = params["span"] == "auto" and checked.span is not None
            if has_automatic_span or len(store) < 2:
                yield None
            else:
                yield self._predict_left_out(store, checked, queries)

    def _check_explainable(self, queries: int, smoother: Smoother) -> None:
        if queries * smoother.rows_per_query > _MOST_EXPLAINED:
            raise ValueError(
                f"Explaining {queries:,} queries with about {smoother.rows_per_query:,} neighbours each would take "
                f"more than {_MOST_EXPLAINED:,} rows. Explain fewer queries at a time."
            )

    def _neighbor_columns(
        self, store: Store[Scales], fit: LocalFit
    ) -> tuple[IntArray, dict[str, AnyArray], FloatArray]:
        """The neighbours' rows, an explanation's first columns, and the weights, sorted by query and distance."""
        order = np.lexsort((fit.rows, fit.distances, fit.query_of_entry))
        rows, distances = fit.rows[order], fit.distances[order] * store.learned.unit
        columns = {"query": fit.query_of_entry, "id": store.take("ids", rows), "distance": distances}
        return rows, columns, fit.influence[order]

    def _export(self) -> dict[str, Any]:
        scales = to_state(self._snapshot().learned, ("centre", "divisor", "unit"))
        return {**super()._export(), **scales, "settings": to_state(self._settings, _SETTING_KEYS)}

    def _restore(self, state: State) -> None:
        super()._restore(state)
        store, settings = self._store, state["settings"]
        if store.is_sparse or store.points.dtype != np.float64 or store.metric.export() != resolve_metric().export():
            raise ValueError("The stored points must be dense, float64 and Euclidean.")
        centre, divisor = (saved_array(state, name, store.width) for name in ("centre", "divisor"))
        if not (divisor > 0).all():
            raise ValueError(f"There must be a positive divisor for each of {store.width} predictors.")
        self._store = store.replace(learned=Scales(centre, divisor, check_positive("unit", state["unit"])))
        # The saved settings pass the same checks as the parameters, which say "no interpolation" in another way.
        surface = {"surface": "interpolate"} if settings["tolerance"] else {"surface": "direct", "tolerance": 1.0}
        self._settings = self._checked_settings({**settings, **surface, "normalize": True}, store.width)
