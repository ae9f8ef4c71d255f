"""k-NN and local linear regression on raw tables."""

from collections.abc import Mapping
from typing import Any

from sklearn.base import MultiOutputMixin

from nearkin._arrays import AnyArray, Data, FloatArray
from nearkin.base.targets import Regressor
from nearkin.base.validation import check_choice, check_quantiles
from nearkin.data.conditions import Where
from nearkin.neighbors.conformal import with_uncertainty
from nearkin.tabular.base import TableModel
from nearkin.tabular.explanation import TableExplanation


class TableRegressor(MultiOutputMixin, Regressor, TableModel):
    """Regression on a raw table: the mean of the neighbours, or a plane through them, under learned weights.

    Several targets share one metric and one set of weights on the neighbours.

    Parameters
    ----------
    n_neighbors, attribute_weights, id_column, column_types, weights, metric
        As for `TableClassifier`.
    random_state, max_instances, n_jobs, algorithm, trees
        As for `TableClassifier`.
    local_model : {"auto", "mean", "linear"}, default="auto"
        What is fitted to each query's neighbours.

    Attributes
    ----------
    attribute_weights_, distance_weights_ : dict
    column_types_ : dict
    notes_ : list of str
    n_neighbors_, weights_, metric_, local_model_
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
    ) -> None:
        self.n_neighbors, self.weights, self.metric, self.local_model = n_neighbors, weights, metric, local_model
        self.attribute_weights, self.id_column, self.column_types = attribute_weights, id_column, column_types
        self.random_state, self.max_instances, self.n_jobs = random_state, max_instances, n_jobs
        self.algorithm, self.trees = algorithm, trees

    @property
    def local_model_(self) -> str:
        """``"mean"`` or ``"linear"``, as given or chosen."""
        return "mean" if self._snapshot().learned.rule.ridges is None else "linear"

    @property
    def distance_weights_(self) -> dict[str, float]:
        """The weights in the distance. They are ``attribute_weights_``, except that they may be far lower for columns
        whose effect the slopes of a local linear fit capture."""
        return dict.fromkeys(self.attribute_weights_, 0.0) | self._layout()[1].column_weights()

    def predict(self, X: Data, among: Data = None, *, where: Where = None, same: Data = None) -> FloatArray:
        """Predictions of shape (queries,) or (queries, outputs).

        A query that ``where`` and ``same`` leave no row gets NaN, and a warning.

        Parameters
        ----------
        X : table of shape (queries, columns), or None
            ``None`` predicts each stored row from the others.
        among : array-like of ids, or boolean mask in the order of ``ids_``, optional
            The only rows that may answer.
        where : dict or callable, optional
            Conditions on the rows that may answer, as for ``CaseBase.retrieve``: for each named column a value, a list
            of values, a range ``(low, high)`` or a function of the cell; or else a function of a whole row.
        same : column name or list of names, optional
            Only rows with the query's own values in these columns may answer it.
        """
        return self._target.decode(self._question(X, among, where, same).estimates())

    def predict_interval(
        self, X: Data, level: float = 0.9, *, among: Data = None, where: Where = None, same: Data = None
    ) -> FloatArray:
        """An interval around each prediction, wider where the neighbours' targets disagree.

        Parameters
        ----------
        X, among, where, same
            As for ``predict``.
        level : float, default=0.9
            The share of queries, drawn like the stored rows, whose interval holds their true target.

        Returns
        -------
        ndarray of shape (queries, 2) or (queries, outputs, 2)
            Lower and upper ends. They are infinite with fewer than ``level / (1 - level)`` stored rows.
        """
        return self._target.decode(self._with_uncertainty(X, level, among=among, where=where, same=same)[1])

    def predict_quantiles(
        self, X: Data, quantiles: Data = (0.1, 0.5, 0.9), *, among: Data = None, where: Where = None, same: Data = None
    ) -> FloatArray:
        """Quantiles of each query's target, which never cross, and are skewed if the model's errors are.

        Parameters
        ----------
        X, among, where, same
            As for ``predict``.
        quantiles : sequence of float, default=(0.1, 0.5, 0.9)
            For each, the share of queries, drawn like the stored rows, whose true target lies below its answer.

        Returns
        -------
        ndarray of shape (queries, quantiles) or (queries, outputs, quantiles)
        """
        levels = check_quantiles(quantiles)
        question = self._question(X, among, where, same)
        return self._target.decode(self._record(question).quantiles(question.evidence(), levels))

    def explain(self, X: Data, among: Data = None, *, where: Where = None, same: Data = None) -> TableExplanation:
        """The comparables behind each prediction, with their original values and each column's share of the distance.

        ``adjusted`` is a comparable's target moved to the query's values, and ``vote`` is never negative. The sum of
        ``vote * adjusted`` is the prediction. So is the sum of ``weight * target``, where weights may be negative.

        Parameters
        ----------
        X, among, where, same
            As for ``predict``.
        """
        return self._target.decode_explanation(self._explanation(X, among, where, same))

    def _with_uncertainty(
        self, X: Data, level: float, *, among: Data = None, where: Where = None, same: Data = None
    ) -> tuple[FloatArray, AnyArray]:
        question = self._question(X, among, where, same)
        return with_uncertainty(question.store, self._record(question), question.evidence(), level)

    def _wants_slopes(self) -> bool | None:
        choice = check_choice("local_model", self.local_model, ("auto", "mean", "linear"))
        return None if choice == "auto" else choice == "linear"
