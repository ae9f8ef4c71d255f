"""Options that several commands share. A command asks for a whole group by the type of one parameter."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import nearkin
from nearkin.cli import terminal
from nearkin.io.options import ReadOptions, mark_named

_SHORT = {
    "Table": "auto",
    "KNeighbors": "knn",
    "RadiusNeighbors": "radius",
    "RBFNetwork": "rbf",
    "LeastSquares": "linear",
}


def methods() -> dict[str, str]:
    """Each method's stem. Only names are read, so ``--help`` imports no estimator."""
    stems = re.findall(r"(\w+)(?:Regressor|Classifier)\b", " ".join(dir(nearkin)))
    return dict(sorted((_SHORT.get(stem, stem.lower()), stem) for stem in stems))


def checked_method(method: str) -> str:
    if method not in methods():
        raise ValueError(f"--method must be one of {', '.join(methods())}; got {method!r}.")
    return method


def estimator_name(method: str, has_classes: bool) -> str | None:
    name = methods()[method] + ("Classifier" if has_classes else "Regressor")
    return name if name in dir(nearkin) else None


Task = Literal["auto", "classification", "regression"]

Source = Annotated[Path, Argument(metavar="SOURCE", help="A model file, or a training table with --target.")]
New = Annotated[Path, Argument(metavar="NEW", help="The rows to predict; - is CSV on standard input.")]
Train = Annotated[Path, Argument(metavar="TRAIN", help="The training table.")]
AnyTable = Annotated[Path, Argument(metavar="TABLE", help="A CSV, TSV, Parquet, xlsx, JSON Lines or ARFF file.")]
ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A .nearkin file.")]
_TARGET = "The column to predict. Repeat it for several columns of numbers."
Target = Annotated[list[str], Option("--target", metavar="COL", help=_TARGET)]
MaybeTarget = Annotated[list[str] | None, Option("--target", metavar="COL", help=_TARGET)]
Level = Annotated[float, Option(metavar="SHARE", help="How often the stated range should hold the truth.")]
Plot = Annotated[Path | None, Option(metavar="FILE", help="Draw the result in a .png, .svg or .pdf file.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
IdColumn = Annotated[str | None, Option("--id", metavar="COL", help="The column that names the rows.")]
Group = Annotated[
    str | None,
    Option("--group", metavar="COL", help="Names rows that may not vouch for each other, such as a patient's."),
]
RowWeight = Annotated[str | None, Option("--row-weight", metavar="COL", help="How much each row counts.")]
Where = Annotated[
    list[str] | None,
    Option("--where", metavar="COL=VALUE", help="Use only the stored rows that meet it; also >= and <=."),
]
Same = Annotated[
    list[str] | None, Option("--same", metavar="COL", help="Use only the stored rows with each new row's own value.")
]
Ignored = Annotated[list[str] | None, Option("--ignore", metavar="COL", help="Leave a column out. Repeatable.")]
Types = Annotated[
    list[str] | None,
    Option(
        "--type",
        metavar="COL=TYPE",
        help="number, category, text, date, boolean, latitude, longitude, or levels as low<mid<high. Repeatable.",
    ),
]


@dataclass(frozen=True)
class Recipe:
    """How to train a model."""

    method: str = "auto"
    task: Task = "auto"
    settings: dict[str, Any] = field(default_factory=dict)
    id_column: str | None = None
    ignore: tuple[str, ...] = ()
    types: dict[str, str] = field(default_factory=dict)
    group: str | None = None
    row_weight: str | None = None


@dataclass(frozen=True)
class Destination:
    """Where a table of results goes."""

    path: Path | None = None
    json: bool = False
    verbatim: bool = False


def pairs(flag: str, given: Iterable[str] | None) -> dict[str, str]:
    """The names and values of a repeated ``NAME=VALUE`` option."""
    found = {}
    for each in given or ():
        name, equals, value = each.partition("=")
        if not (equals and name.strip()):
            raise ValueError(f"{flag} takes NAME=VALUE; got {each!r}.")
        found[name.strip()] = value.strip()
    return found


def _recipe(
    method: Annotated[
        str, Option(metavar="NAME", help=f"{', '.join(methods())}. auto learns which columns matter.")
    ] = "auto",
    task: Annotated[Task, Option(help="Overrule what the target's values suggest.")] = "auto",
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="An argument of the estimator, such as n_neighbors=7. Repeatable."),
    ] = None,
    id_column: IdColumn = None,
    ignore: Ignored = None,
    types: Types = None,
    group: Group = None,
    row_weight: RowWeight = None,
) -> Recipe:
    values = {name: literal(value) for name, value in pairs("--set", settings).items()}
    id_column = values.pop("id_column", None) or id_column
    columns = id_column, tuple(ignore or ()), pairs("--type", types), group, row_weight
    return Recipe(checked_method(method), task, values, *columns)


def literal(text: str) -> Any:
    """A number, list, dict, truth value or None, spelled as in Python or JSON; any other text is itself."""
    import ast
    import json

    words = {"true": True, "false": False, "none": None, "inf": float("inf")}
    if text.lower() in words:
        return words[text.lower()]
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, TypeError, SyntaxError, RecursionError):
            continue
    return text


def _destination(
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Write to a file, in the format of its ending.")
    ] = None,
    json: Json = False,
    verbatim: Annotated[
        bool, Option("--verbatim", help="In a CSV file, put no apostrophe before text that looks like a formula.")
    ] = False,
) -> Destination:
    path = None if str(output) == "-" else output
    if path and json:
        raise ValueError("--json is for standard output. For a file, give -o a name that ends in .jsonl.")
    return Destination(path, json, verbatim and path is not None)


def _reading(
    encoding: Annotated[str, Option(metavar="NAME", help="The tables' text encoding.")] = "utf-8",
    separator: Annotated[str | None, Option(metavar="CHAR", help="A character, tab or space, if in doubt.")] = None,
    decimal: Annotated[Literal["point", "comma"] | None, Option(help="The decimal mark, if in doubt.")] = None,
    date_order: Annotated[Literal["dmy", "mdy", "ymd"] | None, Option(help="The order of dates, if in doubt.")] = None,
    header_row: Annotated[int | None, Option(metavar="N", help="The header's row, counted from 1.")] = None,
    no_header: Annotated[bool, Option("--no-header", help="The first row is data. Detected by default.")] = False,
    all_rows: Annotated[bool, Option("--all-rows", help="Keep rows that look like comments, units or totals.")] = False,
    sheet: Annotated[str | None, Option(metavar="NAME", help="The sheet of an xlsx file.")] = None,
    na: Annotated[
        list[str] | None, Option(metavar="WORD", help="A word that marks a missing cell. Repeatable.")
    ] = None,
    not_na: Annotated[list[str] | None, Option(metavar="WORD", help="Keep a word such as NA as a value.")] = None,
    no_quotes: Annotated[bool, Option("--no-quotes", help="Quotes are ordinary characters.")] = False,
) -> ReadOptions:
    if no_header and header_row:
        raise ValueError("Give --header-row or --no-header, not both.")
    return ReadOptions(
        encoding=encoding,
        separator=mark_named(separator),
        decimal=mark_named(decimal),
        date_order=date_order,
        header_row=0 if no_header else header_row,
        sheet=sheet,
        quotes=not no_quotes,
        all_rows=all_rows,
        na=tuple(na or ()),
        not_na=tuple(not_na or ()),
        note=terminal.note,
    )


_GROUPS: dict[Any, Callable[..., Any]] = {Recipe: _recipe, Destination: _destination, ReadOptions: _reading}


def with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the options of each group in place of the parameter that receives the group."""
    parameters = inspect.signature(command).parameters.values()
    groups = {
        each.name: _GROUPS[each.annotation]
        for each in parameters
        if isinstance(each.annotation, type) and each.annotation in _GROUPS
    }
    members = {name: inspect.signature(build).parameters for name, build in groups.items()}

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        built = {name: build(**{key: arguments.pop(key) for key in members[name]}) for name, build in groups.items()}
        command(**arguments, **built)

    shown = [each for each in parameters if each.name not in groups]
    shown += [each for group in members.values() for each in group.values()]
    run.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in shown]
    )
    run.__annotations__ = {each.name: each.annotation for each in shown}
    return run
