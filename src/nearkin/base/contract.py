"""What an estimator may offer beyond scikit-learn's contract.

Tuning, sharding, model files and the command line ask only for these members. Those with an underscore are hidden from
users, not from the package. A subclass of ``LazyEstimator`` has ``HasState`` and ``ChangesRows`` already. A subclass
of ``VotingRegressor`` or ``VotingClassifier`` need only define ``_weighting`` to get the rest, except ``IsConformal``.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

from nearkin._arrays import AnyArray, Data, FloatArray, Points
from nearkin.base.explanation import Explanation
from nearkin.search.choice import IndexChoice
from nearkin.storage.pickling import HasState
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Batch, Store

__all__ = [
    "ChangesRows",
    "HasInfluence",
    "HasState",
    "IsConformal",
    "LeavesOneOut",
    "PicksLabels",
    "Shardable",
    "TunesRecall",
]

# Values for some of an estimator's parameters, by name.
Setting = Mapping[str, Any]
# Predictions or probabilities; for a classifier with several outputs, a list of probabilities.
Responses = FloatArray | list[FloatArray]


@runtime_checkable
class HasInfluence(Protocol):
    """Shows what each prediction is a sum of."""

    def explain(self, X: Data) -> Explanation: ...


@runtime_checkable
class ChangesRows(Protocol):
    """Keeps its rows under ids, which ``fit`` takes too, and follows each change at once."""

    def add(self, X: Data, y: Data = None, ids: Data = None) -> Self: ...

    def remove(self, ids: Data) -> Self: ...


@runtime_checkable
class LeavesOneOut(Protocol):
    """Answers for each training row as if it had been fitted without that row.

    ``_swept`` names the parameters for which it can try many values at once, without fitting again.
    """

    _swept: frozenset[str]

    def _leave_one_out(
        self, settings: Sequence[Setting], X: Data, y: Data, sample_weight: Data = None
    ) -> Iterator[Responses | None]:
        """The responses under each setting, or ``None`` where only refitting can tell.

        ``X``, ``y`` and ``sample_weight`` are what ``fit`` was given. Only a model that keeps no rows needs them.
        """


@runtime_checkable
class PicksLabels(Protocol):
    """A classifier whose prediction is not simply the most probable class of one output."""

    def _labels_from(self, probabilities: Responses) -> AnyArray: ...


@runtime_checkable
class IsConformal(Protocol):
    """Measures its uncertainty on stored rows that are left out."""

    def _with_uncertainty(self, X: Data, level: float) -> tuple[FloatArray, AnyArray]:
        """The answers and their uncertainty, from a single search.

        A regressor gives predictions and intervals. A classifier gives its first output's probabilities and
        prediction sets, and no set is empty.

        A classifier also takes the keyword ``per_class``, and a table model ``where`` and ``same``.
        """


@runtime_checkable
class TunesRecall(Protocol):
    """May search approximately, and can tune that search on the user's queries."""

    def _choice_for(self, tuning_queries: Data, store: Store) -> IndexChoice:
        """The store's choice of index, with these queries to tune on."""


class Sharding(NamedTuple):
    """How a model's rows are to be measured and indexed on other machines."""

    choice: IndexChoice
    # The arguments of ``resolve_metric``.
    metric: str | Callable[..., float] = "euclidean"
    p: float | None = 2
    metric_params: Mapping[str, object] | None = None
    # Only LOESS sets these: the rows in each local fit, and whether the columns are normalised first.
    loess_neighbors: int | None = None
    normalize: bool = False
    # Parameters that must have these values, because shards support no others.
    required: Setting = MappingProxyType({})


@runtime_checkable
class Shardable(Protocol):
    """The steps of a lazy model's ``fit``, which may run on different machines."""

    def _check_settings(self) -> None:
        """Refuse bad parameters before any work."""

    def _sharding(self) -> Sharding:
        """How the shards must measure and index their rows. It raises if they cannot serve these parameters."""

    def _check_points(self, X: Data, *, reset: bool) -> Points:
        """Checked rows, before any scaling."""

    def _batch(self, X: Data, y: Data, sample_weight: Data) -> Batch:
        """Check some of the rows, and record their width and names."""

    def _adopt(self, store: Store) -> None:
        """Finish the fit: choose any automatic settings, and keep this store, whose rows may lie on other machines."""

    def _lookup(self, X: Data, among: Data = None) -> Lookup:
        """Checked queries for the rows that may answer them."""
