"""What an estimator may offer beyond scikit-learn's contract.

Tuning, sharding, model files and the command line ask only for these members. Those with an underscore are hidden from
users, not from the package. A subclass of ``LazyEstimator`` has ``HasState`` and ``ChangesRows`` already; one of
``VotingRegressor`` or ``VotingClassifier`` has all but ``IsConformal``, once it says in ``_weighting`` who votes.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, Self, runtime_checkable

from nearkin._arrays import AnyArray, Data, FloatArray
from nearkin.estimators.base.explanation import Explanation
from nearkin.storage.pickling import HasState
from nearkin.store.batch import Batch
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store

__all__ = ["ChangesRows", "HasInfluence", "HasState", "IsConformal", "LeavesOneOut", "PicksLabels", "Shardable"]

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
    """Answers for each training row as if fitted without it, for many values of the ``_swept`` parameters at once."""

    _swept: frozenset[str]

    def _leave_one_out(
        self, settings: Sequence[Setting], X: Data, y: Data, sample_weight: Data = None
    ) -> Iterator[Responses | None]:
        """The responses under each setting, or ``None`` where only refitting can tell.

        The data is that of ``fit``, for the sake of models that keep no rows.
        """


@runtime_checkable
class PicksLabels(Protocol):
    """A classifier whose prediction is not simply the most probable class of one output."""

    def _labels_from(self, probabilities: Responses) -> AnyArray: ...


@runtime_checkable
class IsConformal(Protocol):
    """Measures its uncertainty on stored rows that are left out."""

    def _with_uncertainty(self, X: Data, level: float) -> tuple[FloatArray, AnyArray]:
        """From one search: predictions and intervals, or the first output's probabilities and sets, none empty.

        A classifier also takes the keyword ``per_class``, and a table model ``where`` and ``same``.
        """


class Shardable(Protocol):
    """The steps of a lazy model's ``fit``, which may run on different machines."""

    def _check_settings(self) -> None:
        """Refuse bad parameters before any work."""

    def _batch(self, X: Data, y: Data, sample_weight: Data) -> Batch:
        """Check some of the rows, and record their width and names."""

    def _adopt(self, store: Store) -> None:
        """Settle what is left to choose, and answer from this store, wherever its rows lie."""

    def _lookup(self, X: Data, among: Data = None) -> Lookup:
        """Checked queries for the rows that may answer them."""
