"""The arguments and options that several commands share.

Some options come in groups, such as all those that say how a table is written. A command takes a whole group as one
parameter, whose type is the group's class. ``with_option_groups`` shows Typer the options behind it.
"""

import ast
import functools
import inspect
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import nearkin
from nearkin.io.options import ReadOptions, mark_named

# A method is called by the start of its classes' names in lower case, except for these.
_SHORT_METHOD_NAMES = {
    "Table": "auto",
    "KNeighbors": "knn",
    "RadiusNeighbors": "radius",
    "RBFNetwork": "rbf",
    "LeastSquares": "linear",
}


def methods() -> dict[str, str]:
    """What ``--method`` takes, each with the start of its classes' names: "knn" has "KNeighbors".

    Every public regressor and classifier counts. Only their names are read, so that ``--help`` imports none of them.
    """
    stems = re.findall(r"(\w+)(?:Regressor|Classifier)\b", " ".join(dir(nearkin)))
    return dict(sorted((_SHORT_METHOD_NAMES.get(stem, stem.lower()), stem) for stem in stems))


def checked_method(method: str) -> str:
    if method not in methods():
        raise ValueError(f"--method must be one of {', '.join(methods())}; got {method!r}.")
    return method


def estimator_name(method: str, has_classes: bool) -> str | None:
    """The method's classifier or regressor, or None if it has none."""
    name = methods()[method] + ("Classifier" if has_classes else "Regressor")
    return name if name in dir(nearkin) else None


def pairs(flag: str, given: Iterable[str] | None) -> dict[str, str]:
    """The names and values of a repeated ``NAME=VALUE`` option."""
    found = {}
    for word in given or ():
        name, equals, value = word.partition("=")
        if not (equals and name.strip()):
            raise ValueError(f"{flag} takes NAME=VALUE; got {word!r}.")
        found[name.strip()] = value.strip()
    return found


def literal(text: str) -> Any:
    """A number, list, dict, truth value or None, spelled as in Python or JSON. Any other text stays as it is."""
    words = {"true": True, "false": False, "none": None, "inf": float("inf")}
    if text.lower() in words:
        return words[text.lower()]
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, TypeError, SyntaxError, RecursionError):
            continue
    return text


def parse_settings(given: Iterable[str] | None) -> dict[str, Any]:
    """The words of ``--set`` as an estimator's arguments."""
    return {name: literal(value) for name, value in pairs("--set", given).items()}


# Single arguments and options

Task = Literal["auto", "classification", "regression"]

Source = Annotated[Path, Argument(metavar="SOURCE", help="A model file, or a training table with --target.")]
New = Annotated[Path, Argument(metavar="NEW", help="The rows to predict; - is CSV on standard input.")]
Train = Annotated[Path, Argument(metavar="TRAIN", help="The training table.")]
AnyTable = Annotated[Path, Argument(metavar="TABLE", help="A CSV, TSV, Parquet, xlsx, JSON Lines or ARFF file.")]
ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A .nearkin file.")]
_TARGET_HELP = "The column to predict. Repeat it for several columns of numbers."
Target = Annotated[list[str], Option("--target", metavar="COL", help=_TARGET_HELP)]
MaybeTarget = Annotated[list[str] | None, Option("--target", metavar="COL", help=_TARGET_HELP)]
Method = Annotated[str, Option("--method", metavar="NAME", help=f"One of {', '.join(methods())}.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="An argument of the estimator, such as n_neighbors=7. Repeatable."),
]
Level = Annotated[float, Option(metavar="SHARE", help="How often the stated range should hold the truth.")]
Plot = Annotated[Path | None, Option(metavar="FILE", help="Draw the result in a .png, .svg or .pdf file.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
IdColumn = Annotated[str | None, Option("--id", metavar="COL", help="The column that names the rows.")]
Group = Annotated[
    str | None,
    Option("--group", metavar="COL", help="Labels rows that belong together, such as one patient's visits."),
]
RowWeight = Annotated[str | None, Option("--row-weight", metavar="COL", help="How much each row counts.")]
Exposure = Annotated[
    str | None, Option("--exposure", metavar="COL", help="The time or size over which each target was counted.")
]
Where = Annotated[
    list[str] | None,
    Option("--where", metavar="COL=VALUE", help="Use only the stored rows that meet it; also >= and <=. Repeatable."),
]
Same = Annotated[
    list[str] | None, Option("--same", metavar="COL", help="Use only the stored rows with each new row's own value.")
]
Within = Annotated[
    list[str] | None,
    Option(
        "--within",
        metavar="COL=AMOUNT",
        help="Use only the stored rows this close to each new row: area=20, sold=365d, or kilometres for a latitude.",
    ),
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


# Groups of options


@dataclass(frozen=True)
class Recipe:
    """How to train a model. Columns are named as the user typed them."""

    method: str = "auto"
    task: Task = "auto"
    settings: dict[str, Any] = field(default_factory=dict)
    id_column: str | None = None
    ignore: tuple[str, ...] = ()
    types: dict[str, str] = field(default_factory=dict)
    group: str | None = None
    row_weight: str | None = None
    exposure: str | None = None
    rising: tuple[str, ...] = ()
    falling: tuple[str, ...] = ()
    target_scale: str = "auto"
    time_column: str = "auto"


def _recipe(
    method: Annotated[
        str, Option(metavar="NAME", help=f"One of {', '.join(methods())}. auto learns which columns matter.")
    ] = "auto",
    task: Annotated[Task, Option(help="Overrule what the target's values suggest.")] = "auto",
    settings: Settings = None,
    id_column: IdColumn = None,
    ignore: Ignored = None,
    types: Types = None,
    group: Group = None,
    row_weight: RowWeight = None,
    exposure: Exposure = None,
    rising: Annotated[
        list[str] | None, Option(metavar="COL", help="The prediction never falls as this column rises. Repeatable.")
    ] = None,
    falling: Annotated[
        list[str] | None, Option(metavar="COL", help="The prediction never rises as this column rises. Repeatable.")
    ] = None,
    target_scale: Annotated[
        Literal["auto", "linear", "log"], Option(help="Adjust comparables by differences, or by ratios with log.")
    ] = "auto",
    time_column: Annotated[
        str, Option(metavar="COL|none", help="The dates that order the rows. auto takes the only column of dates.")
    ] = "auto",
) -> Recipe:
    arguments = parse_settings(settings)
    return Recipe(
        method=checked_method(method),
        task=task,
        id_column=arguments.pop("id_column", None) or id_column,
        settings=arguments,
        ignore=tuple(ignore or ()),
        types=pairs("--type", types),
        group=group,
        row_weight=row_weight,
        exposure=exposure,
        rising=tuple(rising or ()),
        falling=tuple(falling or ()),
        target_scale=target_scale,
        time_column=time_column,
    )


@dataclass(frozen=True)
class Destination:
    """Where a table of results goes. Without a path, that is standard output."""

    path: Path | None = None
    json: bool = False
    verbatim: bool = False


def _destination(
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Write to a file, in the format of its ending.")
    ] = None,
    as_json: Json = False,
    verbatim: Annotated[
        bool, Option("--verbatim", help="In a CSV file, put no apostrophe before text that looks like a formula.")
    ] = False,
) -> Destination:
    path = None if str(output) == "-" else output
    if path and as_json:
        raise ValueError("--json is for standard output. For a file, give -o a name that ends in .jsonl.")
    return Destination(path, as_json, verbatim and path is not None)


def _read_options(
    encoding: Annotated[str, Option(metavar="NAME", help="The tables' text encoding.")] = "utf-8",
    separator: Annotated[str | None, Option(metavar="CHAR", help="A character, tab or space, if in doubt.")] = None,
    decimal: Annotated[Literal["point", "comma"] | None, Option(help="The decimal mark, if in doubt.")] = None,
    date_order: Annotated[
        Literal["dmy", "mdy", "ymd"] | None, Option(help="Whether the day, month or year comes first, if in doubt.")
    ] = None,
    header_row: Annotated[int | None, Option(metavar="N", help="The header's row, counted from 1.")] = None,
    no_header: Annotated[bool, Option("--no-header", help="The first row is data. Detected by default.")] = False,
    all_rows: Annotated[bool, Option("--all-rows", help="Use rows that look like comments, units or totals.")] = False,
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
    )


# The parameters of each function are the group's options.
_GROUP_BUILDERS: dict[Any, Callable[..., Any]] = {
    Recipe: _recipe,
    Destination: _destination,
    ReadOptions: _read_options,
}


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that Typer sees the options of each group, in place of the parameter that takes the group."""
    own_parameters = []
    builders = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(parameter.annotation, type) and parameter.annotation in _GROUP_BUILDERS:
            builders[name] = _GROUP_BUILDERS[parameter.annotation]
        else:
            own_parameters.append(parameter)
    members = {name: inspect.signature(build).parameters for name, build in builders.items()}

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        groups = {}
        for name, build in builders.items():
            groups[name] = build(**{option: arguments.pop(option) for option in members[name]})
        command(**arguments, **groups)

    # Typer reads a function's signature and annotations. Keyword-only parameters may come in any order.
    shown = own_parameters + [option for group in members.values() for option in group.values()]
    keywords = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in shown]
    run.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in shown}
    return run
