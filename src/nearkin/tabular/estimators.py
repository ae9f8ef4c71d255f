"""The two table models: a classifier and a regressor that take a raw table."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from sklearn.base import MultiOutputMixin

from nearkin._arrays import AnyArray, BoolArray, Data, FloatArray
from nearkin.base.lazy import LazyClassifier
from nearkin.base.targets import Regressor, check_same_order
from nearkin.base.validation import check_choice, check_flag, check_level, check_quantiles
from nearkin.data.conditions import Where
from nearkin.data.schema import Schema
from nearkin.neighbors.conformal import listed_labels
from nearkin.store.labels import ClassWeight
from nearkin.tabular import uncertainty
from nearkin.tabular.base import TableModel
from nearkin.tabular.explanation import TableExplanation
from nearkin.tabular.queries import TableLookup, Within
from nearkin.tabular.validation import FitOptions


class TableClassifier(TableModel, LazyClassifier):
    """Classification of a raw table: a vote of comparable rows corrects a first guess, and is calibrated.

    Columns may hold numbers, categories, dates, text or places, with missing cells. Later tables are matched by name.

    Parameters
    ----------
    n_neighbors : int or "auto", default="auto"
        How many rows vote.
    attribute_weights : "auto", "uniform" or dict, default="auto"
        Learned, equal, or a factor for each named column's standardised differences (1 for the others).
        A factor of ``"auto"`` is learned, and the key ``"*"`` stands for the others: ``{"age": 2, "*": "auto"}``.
    id_column : str, optional
        The column of unique row ids, which ``explain`` shows and ``remove`` takes. By default, ids count from 0.
    column_types : dict, optional
        Overrides inferred types by column name: ``"number"``, ``"boolean"``, ``"category"``, ``"ordered"`` or a list
        of levels in order, ``"date"``, ``"text"``, ``"latitude"`` with ``"longitude"``, ``"id"`` (shown but not
        compared) or ``"ignore"`` (not stored).
    weights : str, default="auto"
        Or a named weighting of `KNeighborsClassifier`.
    metric : {"auto", "manhattan", "euclidean"}, default="auto"
        The distance between encoded rows. ``"auto"`` is Euclidean.
    random_state : int, RandomState or None, default=0
        Draws the folds and the sample that weights are learned on.
    max_instances : int, optional
        Keep only this many of the newest rows.
    n_jobs : int, optional
        Threads; by default every core.
    algorithm : {"auto", "brute", "kd_tree", "ball_tree"}, default="auto"
        The index, as for `NearestNeighbors`. Only speed depends on it.
    class_weight : dict or "balanced", optional
        Scales each class's probability, as if it were so many times as frequent. ``"balanced"`` makes all alike.
    trees : bool, default=True
        Whether the first guess may use boosted trees. It does from 500 rows on, for up to 12 classes or outputs, unless
        ``attribute_weights`` fixes a weight above 0.
    monotonic_cst : dict, optional
        1 for each column that the answer may only rise with, and -1 for each that it may only fall with:
        ``{"income": 1, "debt": -1}``. It needs two classes, and is about the probability of ``classes_[1]``.
    time_column : str or None, default="auto"
        The column of dates that orders the rows. For later dates the model follows the trend, and its sets allow for
        the errors of a backtest. ``"auto"`` takes a table's only column of dates, and ``None`` takes none.
    verbose : bool, default=False
        Whether ``fit`` shows its progress.

    Attributes
    ----------
    attribute_weights_ : dict
    column_types_ : dict
    notes_ : list of str
    leaking_columns_ : list of str
    n_neighbors_, weights_, metric_, time_column_
        The settings in use.
    classes_ : ndarray of shape (classes,)

    Examples
    --------
    >>> from nearkin import TableClassifier, load_penguins
    >>> penguins = load_penguins()
    >>> X, y = penguins.drop(columns="species"), penguins["species"]
    >>> model = TableClassifier().fit(X[1:], y[1:])
    >>> model.predict(X[:1]).tolist(), model.column_types_["island"]
    (['Adelie'], 'category')
    """

    __module__ = "nearkin"

    def __init__(
        self,
        n_neighbors: int | str = "auto",
        *,
        attribute_weights: Any = "auto",
        id_column: Any = None,
        column_types: Mapping[Any, Any] | None = None,
        weights: str = "auto",
        metric: str = "auto",
        random_state: Any = 0,
        max_instances: int | None = None,
        n_jobs: int | None = None,
        algorithm: str = "auto",
        class_weight: ClassWeight = None,
        trees: bool = True,
        monotonic_cst: Mapping[Any, int] | None = None,
        time_column: Any = "auto",
        verbose: bool = False,
    ) -> None:
        self.n_neighbors, self.weights, self.metric = n_neighbors, weights, metric
        self.attribute_weights, self.id_column, self.column_types = attribute_weights, id_column, column_types
        self.random_state, self.max_instances, self.n_jobs = random_state, max_instances, n_jobs
        self.algorithm, self.class_weight, self.trees = algorithm, class_weight, trees
        self.monotonic_cst, self.time_column, self.verbose = monotonic_cst, time_column, verbose

    def fit(self, X: Data, y: Data, sample_weight: Data = None, ids: Data = None, groups: Data = None) -> Self:
        """Infer the columns' types, fix their scales, learn what matters, choose the settings and calibrate.

        Parameters
        ----------
        X : pandas, polars or Arrow table, dict of columns, or array-like of shape (rows, columns)
            The rows to store.
        y : array-like of shape (rows,)
            Their classes.
        sample_weight : array-like of shape (rows,), optional
            Scales each row's vote, and its say in what is learned. A row of weight 0 is not stored.
        ids : array-like of int or str, optional
            A unique id for each row. By default, its cell in ``id_column``, or else its position.
        groups : array-like of shape (rows,), optional
            Labels rows that belong together. Wherever a row is left out of its own neighbours, its whole group is.
        """
        return self._fit(X, y, sample_weight, ids, groups)

    def predict(
        self, X: Data, among: Data = None, *, where: Where = None, same: Data = None, within: Within = None
    ) -> AnyArray:
        """The likeliest class of each query, or ``None`` with a warning if the conditions leave it no row.

        Parameters
        ----------
        X : table of shape (queries, columns), or None
            ``None`` predicts each stored row from the others.
        among : array-like of ids, or boolean mask in the order of ``ids_``, optional
            The only rows that may answer.
        where : dict or callable, optional
            Conditions on the rows that may answer. Each named column gets a value, a list of values, a range
            ``(low, high)`` or a function of the cell. A function in place of the dict tests a whole row.
        same : column name or list of names, optional
            Only rows with the query's own values in these columns may answer it.
        within : dict, optional
            Only rows at most this far from the query's own values may answer it: ``{"sold": "365d", "area": 200}``.
            Under the name of a latitude column, the amount is the distance between places in kilometres.
        """
        lookup = self._table_lookup(X, among, where, same, within)
        return lookup.predictions(lookup.estimates())

    def predict_proba(
        self, X: Data, among: Data = None, *, where: Where = None, same: Data = None, within: Within = None
    ) -> FloatArray:
        """Calibrated probabilities of shape (queries, classes).

        None is exactly 0, unless the conditions leave its class no row. All are NaN if they leave no row at all.

        Parameters
        ----------
        X, among, where, same, within
            As for ``predict``.
        """
        lookup = self._table_lookup(X, among, where, same, within)
        lookup.store.learned.warn_if_stale()
        return lookup.estimates()

    def predict_set(
        self,
        X: Data,
        level: float = 0.9,
        *,
        allow_empty: bool = True,
        per_class: bool = False,
        among: Data = None,
        where: Where = None,
        same: Data = None,
        within: Within = None,
    ) -> list[Any]:
        """The plausible labels for each query, likeliest first.

        Parameters
        ----------
        X, among, where, same, within
            As for ``predict``. A query that they leave no row gets an empty set.
        level : float, default=0.9
            The share of queries whose set holds their true label.
        allow_empty : bool, default=True
            A model that is right more often than ``level`` gives its least certain queries an empty set.
            With ``False`` every set holds the prediction, and coverage may exceed the level.
        per_class : bool, default=False
            Keep the level within each true class, however rare, and not only on average. Sets are larger.

        Returns
        -------
        list of lists of labels
        """
        lookup = self._table_lookup(X, among, where, same, within)
        probabilities, members = _with_sets(lookup, level, allow_empty, per_class)
        return listed_labels(lookup.store.labels[0].classes, probabilities, members)

    def explain(
        self, X: Data, among: Data = None, *, where: Where = None, same: Data = None, within: Within = None
    ) -> TableExplanation:
        """The comparables behind each prediction, with their original values and the part that each column played.

        The ``weight`` of a class sums to its probability, and ``vote`` is a row's share of the plain vote. In the
        frame, a class with no vote is represented by its nearest row, which carries the probability that it is left.

        Parameters
        ----------
        X, among, where, same, within
            As for ``predict``.
        """
        return self._explanation(X, self._table_lookup(X, among, where, same, within))

    def _with_uncertainty(
        self, X: Data, level: float, *, per_class: bool = False, **conditions: Any
    ) -> tuple[FloatArray, AnyArray]:
        return _with_sets(self._table_lookup(X, **conditions), level, False, per_class)


class TableRegressor(MultiOutputMixin, Regressor, TableModel):
    """Regression on a raw table: a weighted mean of comparable rows, each adjusted for how it differs from the query.

    Parameters
    ----------
    n_neighbors, attribute_weights, id_column, column_types, weights, metric
        As for `TableClassifier`.
    random_state, max_instances, n_jobs, algorithm, trees, verbose
        As for `TableClassifier`.
    local_model : {"auto", "mean", "linear"}, default="auto"
        ``"mean"`` averages the comparables' targets as they are. The other two adjust them to the query first.
    target_scale : {"auto", "linear", "log"}, default="auto"
        ``"linear"`` adjusts comparables by differences. ``"log"`` adjusts them by ratios, which suits prices, counts
        and other amounts; zeros are fine. ``"auto"`` takes the one that held-out rows favour. Either way the prediction
        is a mean, in the target's own unit.
    monotonic_cst : dict, optional
        1 for each column that the prediction may only rise with, and -1 for each that it may only fall with:
        ``{"area": 1, "age": -1}``.
    time_column : str or None, default="auto"
        The column of dates that orders the rows. For later dates the model follows the trend, and its intervals allow
        for the errors of a backtest. ``"auto"`` takes a table's only column of dates, and ``None`` takes none.

    Attributes
    ----------
    attribute_weights_, distance_weights_ : dict
    column_types_ : dict
    notes_, leaking_columns_ : list of str
    n_neighbors_, weights_, metric_, local_model_, target_scale_, time_column_
        The settings in use.

    Examples
    --------
    >>> from nearkin import TableRegressor, load_penguins
    >>> penguins = load_penguins().dropna(subset="body_mass_g")
    >>> X, y = penguins.drop(columns="body_mass_g"), penguins["body_mass_g"]
    >>> low, high = TableRegressor().fit(X[1:], y[1:]).predict_interval(X[:1], level=0.9)[0]
    >>> bool(3000 < low < y[0] < high < 4800)
    True
    """

    __module__ = "nearkin"

    def __init__(
        self,
        n_neighbors: int | str = "auto",
        *,
        attribute_weights: Any = "auto",
        id_column: Any = None,
        column_types: Mapping[Any, Any] | None = None,
        weights: str = "auto",
        metric: str = "auto",
        local_model: str = "auto",
        random_state: Any = 0,
        max_instances: int | None = None,
        n_jobs: int | None = None,
        algorithm: str = "auto",
        trees: bool = True,
        target_scale: str = "auto",
        monotonic_cst: Mapping[Any, int] | None = None,
        time_column: Any = "auto",
        verbose: bool = False,
    ) -> None:
        self.n_neighbors, self.weights, self.metric, self.local_model = n_neighbors, weights, metric, local_model
        self.attribute_weights, self.id_column, self.column_types = attribute_weights, id_column, column_types
        self.random_state, self.max_instances, self.n_jobs = random_state, max_instances, n_jobs
        self.algorithm, self.trees, self.target_scale = algorithm, trees, target_scale
        self.monotonic_cst, self.time_column, self.verbose = monotonic_cst, time_column, verbose

    @property
    def local_model_(self) -> str:
        """``"linear"`` if the comparables are adjusted to the query, and ``"mean"`` if they are not."""
        return "linear" if self._snapshot().learned.predictor.is_adjusted else "mean"

    @property
    def target_scale_(self) -> str:
        """``"linear"`` or ``"log"``, as given or chosen."""
        return str(self._snapshot().learned.predictor.target_scale)

    @property
    def distance_weights_(self) -> dict[str, float]:
        """The weights in the distance. A column that comparables are adjusted for may count for less here."""
        return dict.fromkeys(self.attribute_weights_, 0.0) | self._layout()[1].column_weights()

    def fit(
        self, X: Data, y: Data, sample_weight: Data = None, ids: Data = None, groups: Data = None, exposure: Data = None
    ) -> Self:
        """Infer the columns' types, fix their scales, learn what matters, choose the settings and calibrate.

        Parameters
        ----------
        X, sample_weight, ids, groups
            As for ``TableClassifier.fit``.
        y : array-like of shape (rows,) or (rows, outputs)
            The rows' targets.
        exposure : array-like of shape (rows,), optional
            The time or the size that each target was counted over, such as the years that a policy ran. Predictions
            are in proportion to it. It is 1 by default.
        """
        return self._fit(X, y, sample_weight, ids, groups, exposure)

    def add(
        self,
        X: Data,
        y: Data = None,
        ids: Data = None,
        sample_weight: Data = None,
        groups: Data = None,
        exposure: Data = None,
    ) -> Self:
        """Store more rows. Scales and settings stay as ``fit`` chose them. A rejected call changes nothing.

        Parameters
        ----------
        X, y, ids, sample_weight, groups
            As for ``TableClassifier.add``.
        exposure : array-like of shape (rows,), optional
            As for ``fit``.
        """
        check_same_order(X, y)
        with self._changeable().change_lock:
            self._store = self._with_rows(self._store, X, y, sample_weight, ids, groups, exposure=exposure)
        return self

    def upsert(
        self,
        X: Data,
        y: Data = None,
        ids: Data = None,
        sample_weight: Data = None,
        groups: Data = None,
        exposure: Data = None,
    ) -> Self:
        """Replace the rows whose ids are stored, and add the others. A replaced row keeps its position.

        Parameters
        ----------
        X, y, ids, sample_weight, groups, exposure
            As for ``add``. The ids may come from ``id_column``. By default, a replaced row stays in its group.
        """
        check_same_order(X, y)
        with self._changeable().change_lock:
            self._store = self._with_rows(self._store, X, y, sample_weight, ids, groups, exposure, replaces=True)
        return self

    def predict(
        self,
        X: Data,
        among: Data = None,
        *,
        where: Where = None,
        same: Data = None,
        within: Within = None,
        exposure: Data = None,
    ) -> FloatArray:
        """Predictions of shape (queries,) or (queries, outputs). None is negative unless a stored target is.

        A query that the conditions leave no row gets NaN, and a warning.

        Parameters
        ----------
        X, among, where, same, within
            As for ``TableClassifier.predict``: the queries, and conditions on the rows that may answer them.
        exposure : float or array-like of shape (queries,), default=1
            The time or the size to predict for.
        """
        return self._target.decode(self._table_lookup(X, among, where, same, within, exposure).estimates())

    def predict_interval(
        self,
        X: Data,
        level: float = 0.9,
        *,
        among: Data = None,
        where: Where = None,
        same: Data = None,
        within: Within = None,
        exposure: Data = None,
    ) -> FloatArray:
        """An interval for each target, which is wider where the errors on similar stored rows were larger.

        Parameters
        ----------
        X, among, where, same, within, exposure
            As for ``predict``.
        level : float, default=0.9
            The share of queries whose interval holds their true target.

        Returns
        -------
        ndarray of shape (queries, 2) or (queries, outputs, 2)
            Lower and upper ends. They are unbounded with fewer than ``level / (1 - level)`` stored rows.
        """
        _, ends = _with_intervals(self._table_lookup(X, among, where, same, within, exposure), level)
        return self._target.decode(ends)

    def predict_quantiles(
        self,
        X: Data,
        quantiles: Data = (0.1, 0.5, 0.9),
        *,
        among: Data = None,
        where: Where = None,
        same: Data = None,
        within: Within = None,
        exposure: Data = None,
    ) -> FloatArray:
        """Quantiles of each query's target, which never cross, and are skewed if the model's errors are.

        Parameters
        ----------
        X, among, where, same, within, exposure
            As for ``predict``.
        quantiles : sequence of float, default=(0.1, 0.5, 0.9)
            For each, the share of queries whose true target lies below its answer.

        Returns
        -------
        ndarray of shape (queries, quantiles) or (queries, outputs, quantiles)
        """
        levels = check_quantiles(quantiles)
        lookup = self._table_lookup(X, among, where, same, within, exposure)
        lookup.store.learned.warn_if_stale()
        return self._target.decode(uncertainty.quantiles(lookup, lookup.evidence(), levels))

    def explain(
        self,
        X: Data,
        among: Data = None,
        *,
        where: Where = None,
        same: Data = None,
        within: Within = None,
        exposure: Data = None,
    ) -> TableExplanation:
        """The comparables behind each prediction, with their original values and the part that each column played.

        ``adjusted`` is a comparable's target moved to the query's values, and ``vote`` is never negative. The sum of
        ``vote * adjusted`` is the prediction. So is the sum of ``weight * target``, where weights may be negative.

        Parameters
        ----------
        X, among, where, same, within, exposure
            As for ``predict``.
        """
        return self._explanation(X, self._table_lookup(X, among, where, same, within, exposure))

    def _with_uncertainty(self, X: Data, level: float, **conditions: Any) -> tuple[FloatArray, AnyArray]:
        return _with_intervals(self._table_lookup(X, **conditions), level)

    def _training_options(self, schema: Schema) -> FitOptions:
        local_model = check_choice("local_model", self.local_model, ("auto", "mean", "linear"))
        return replace(
            super()._training_options(schema),
            adjusts=local_model != "mean",
            target_scale=check_choice("target_scale", self.target_scale, ("auto", "linear", "log")),
        )


def _with_sets(lookup: TableLookup, level: float, allow_empty: bool, per_class: bool) -> tuple[FloatArray, BoolArray]:
    """The queries' probabilities, and marks for the classes in their sets."""
    level, per_class = check_level(level), check_flag("per_class", per_class)
    lookup.store.learned.warn_if_stale()
    evidence = lookup.evidence()
    members = uncertainty.set_members(lookup, evidence, level, allow_empty=allow_empty, per_class=per_class)
    return evidence.estimates, members


def _with_intervals(lookup: TableLookup, level: float) -> tuple[FloatArray, FloatArray]:
    """The queries' predictions, and the ends of their intervals."""
    level = check_level(level)
    lookup.store.learned.warn_if_stale()
    evidence = lookup.evidence()
    return evidence.estimates, uncertainty.intervals(lookup, evidence, level)
