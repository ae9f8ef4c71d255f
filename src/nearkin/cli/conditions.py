"""Turn the words of ``--where``, ``--same`` and ``--within`` into the library's arguments, which it then evaluates."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from nearkin._errors import InputError
from nearkin.cli.options import literal, pairs
from nearkin.data.table import find_column, matching_columns

if TYPE_CHECKING:
    from nearkin.cli.model import Model


class Term(NamedTuple):
    """A word such as ``year>=2008``, in its three parts."""

    column: str
    sign: str
    value: str


def terms(flag: str, words: Iterable[str] | None) -> list[Term]:
    """Split words such as ``a=1``, ``a>=1`` and ``a<=1``."""
    found = []
    for word in words or ():
        ((name, value),) = pairs(flag, [word]).items()
        if name.endswith(("<", ">")):
            found.append(Term(name[:-1].strip(), f"{name[-1]}=", value))
        else:
            found.append(Term(name, "=", value))
    return found


def read_where(given: Iterable[Term], columns: Collection[str]) -> dict[str, Any]:
    """The ``where`` for some terms. Several values for one column are alternatives, and two limits make a range.

    The values stay text, since the library reads each in the spelling of its column.
    """
    where: dict[str, Any] = {}
    for term in given:
        name = column_among(term.column, columns)
        if name in where and isinstance(where[name], list) != (term.sign == "="):
            raise InputError(f"--where takes values or a range for {name!r}, not both.")
        if term.sign == "=":
            where[name] = [*where.get(name, []), term.value]
        else:
            low, high = where.get(name, (None, None))
            where[name] = (term.value, high) if term.sign == ">=" else (low, term.value)
    return where


def read_within(words: Iterable[str] | None, columns: Collection[str]) -> dict[str, Any]:
    return {column_among(name, columns): literal(amount) for name, amount in pairs("--within", words).items()}


def column_among(name: str, columns: Collection[str]) -> str:
    """The column of a model that a name means, whatever its letter case and spacing."""
    matches = matching_columns(name, columns)
    return matches[0] if len(matches) == 1 else find_column(name, columns, named=True)


def conditions_for(
    model: "Model", where: list[str] | None = None, same: list[str] | None = None, within: list[str] | None = None
) -> dict[str, Any]:
    """The keyword arguments that say which stored rows may answer a query. There are none if all may."""
    if not (where or same or within or model.within):
        return {}
    if not (model.takes_tables and len(model.steps) == 1):
        raise InputError(
            f"--where, --same and --within need the rows' own cells, which a {model.name} lacks. Use --method auto."
        )
    columns = [name for name, kind in model.final.column_types_.items() if kind != "ignore"]
    # As everywhere, one word may list several columns.
    same_names = [
        name for word in same or () for name in ([word] if matching_columns(word, columns) else word.split(","))
    ]
    arguments = {
        "where": read_where(terms("--where", where), columns),
        "same": [column_among(name, columns) for name in same_names],
        "within": model.within | read_within(within, columns),
    }
    return {name: value for name, value in arguments.items() if value}
