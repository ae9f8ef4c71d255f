"""k-NN and local linear regression on raw tables."""

from collections.abc import Mapping
from typing import Any

from nearkin._arrays import Data, FloatArray
from nearkin.estimators.base.explanation import Explanation
from nearkin.estimators.base.times import Regressor
from nearkin.estimators.base.validation import check_choice
from nearkin.estimators.tables.base import TableModel
from nearkin.estimators.tables.explanation import table_explanation
from nearkin.store.voters import Voters
from nearkin.tables.prediction import Search


class TableRegressor(Regressor, TableModel):
    """Regression on a raw table: the mean of the neighbours, or a plane through them, under learned weights.

    Parameters
    ----------
    n_neighbors, attribute_weights, id_column, column_types, weights, metric
        As for `TableClassifier`.
    random_state, max_instances, n_jobs, algorithm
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
    ) -> None:
        self.n_neighbors, self.weights, self.metric, self.local_model = n_neighbors, weights, metric, local_model
        self.attribute_weights, self.id_column, self.column_types = attribute_weights, id_column, column_types
        self.random_state, self.max_instances, self.n_jobs = random_state, max_instances, n_jobs
        self.algorithm = algorithm

    @property
    def local_model_(self) -> str:
        """``"mean"`` or ``"linear"``, as given or chosen."""
        return "mean" if self._snapshot().learned.rule.ridges is None else "linear"

    @property
    def distance_weights_(self) -> dict[str, float]:
        """The weights in the distance. They are ``attribute_weights_``, except that they may be far lower for columns
        whose effect the slopes of a local linear fit capture."""
        return dict.fromkeys(self.attribute_weights_, 0.0) | self._layout()[1].column_weights()

    def predict(self, X: Data, among: Data = None) -> FloatArray:
        """Predictions of shape (queries,).

        Parameters
        ----------
        X : table of shape (queries, columns), or None
            ``None`` predicts each stored row from the others.
        among : array-like of ids, or boolean mask in the order of ``ids_``, optional
            The only rows that may answer.
        """
        return self._estimates(self._lookup(X, among))

    def predict_interval(self, X: Data, level: float = 0.9) -> FloatArray:
        """An interval around each prediction, wider where the neighbours' targets disagree.

        Parameters
        ----------
        X : table of shape (queries, columns)
        level : float, default=0.9
            The share of queries, drawn like the stored rows, whose interval holds their true target.

        Returns
        -------
        ndarray of shape (queries, 2)
            Lower and upper ends. They are infinite with fewer than ``level / (1 - level)`` stored rows.
        """
        return self._with_uncertainty(X, level)[1]

    def explain(self, X: Data, among: Data = None) -> Explanation:
        """The neighbours behind each prediction, with their original values and each column's share of the distance.

        The sum of ``weight * target`` is the prediction. Some weights of a local linear fit may be negative.

        Parameters
        ----------
        X, among
            As for ``predict``.
        """
        asked = self._lookup(X, among)
        rule, search = asked.store.learned.rule, Search(asked, asked.store.learned.encoding)
        voters = Voters.of_rows(asked.store, search.lookup(rule.k + 1).all())
        predictions = search.combine(rule, voters, None)
        voters, influence, _ = search.influence(rule, voters)
        cells = self._cells(asked.store, voters.found.rows)
        return table_explanation(search, voters.found, cells, voters.targets, influence, predictions)

    def _wants_slopes(self) -> bool | None:
        choice = check_choice("local_model", self.local_model, ("auto", "mean", "linear"))
        return None if choice == "auto" else choice == "linear"
