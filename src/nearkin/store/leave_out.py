"""Leave-one-out search for some of the stored rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from nearkin._arrays import IntArray, Points
from nearkin.search.neighborhoods import Request
from nearkin.store.lookup import Lookup, Result


@dataclass(frozen=True)
class LeaveOut(Lookup):
    """A lookup in which query q never finds the stored row ``own[q]``. ``own=None`` leaves nothing out."""

    own: IntArray | None = field(kw_only=True)

    def _waves(self, answer: Callable[..., Result], most_queries: int) -> Iterator[tuple[slice, Result]]:
        done = 0

        def without_own(queries: Points, request: Request, _: None) -> Result:
            return answer(queries, request, None if self.own is None else self.own[done : done + queries.shape[0]])

        for span, result in super()._waves(without_own, most_queries):
            done = span.stop
            yield span, result
