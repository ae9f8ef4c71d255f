"""Change a model file, one command at a time."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from nearkin.cli import terminal
from nearkin.cli.model import Model
from nearkin.cli.output import write_json
from nearkin.cli.terminal import printable


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other commands from writing the file. The system drops the lock if this process dies."""
    real = path.resolve()
    lock = FileLock(real.with_name(f".{real.name}.lock"))
    try:
        lock.acquire(timeout=1)
    except Timeout:
        terminal.note(f"Waiting for another command to finish with {path}.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def changing(path: Path) -> Iterator[Model]:
    """Load a model under the lock, and save it if the block ends without an error."""
    path.stat()  # A mistyped name should leave no lock file.
    with locked(path):
        model = Model.load(path)
        model.require("remove", "have rows added or removed; fit it again")
        yield model
        model.save(path)


def report_change(path: Path, model: Model, deed: str, ids: list[object], as_json: bool) -> None:
    rows = len(model.final.ids_)
    if as_json:
        stale = bool(getattr(model.final, "calibration_stale_", False))
        write_json({deed: len(ids), "ids": ids, "rows": rows, "calibration_stale": stale})
    else:
        terminal.say(f"{deed.capitalize()} {terminal.counted(len(ids))}; {path} now holds {rows:,}.")


_MOST_LISTED = 30


def describe(model: Model) -> dict[str, Any]:
    first, final = model.steps[0], model.final
    facts: dict[str, Any] = {"model": " > ".join(type(step).__name__ for step in model.steps)}
    if hasattr(final, "predict"):
        facts |= {"task": "classification" if model.has_classes else "regression", "target": model.target}
    if hasattr(final, "ids_"):
        facts |= {"rows": len(final.ids_), "id_column": model.id_column or getattr(first, "id_column", None)}
    if model.has_classes:
        facts["classes"] = final.classes_
    if hasattr(final, "calibration_stale_"):
        facts["calibration_stale"] = final.calibration_stale_
    if hasattr(final, "get_params"):
        # A setting of "auto" is shown as what it came to.
        facts["settings"] = {
            name: getattr(final, f"{name}_", value) if isinstance(value, str) and value == "auto" else value
            for name, value in final.get_params(deep=False).items()
            if value is not None and name not in ("attribute_weights", "column_types", "id_column")
        }
    return facts | {"columns": _columns(first)}


def _columns(first: Any) -> dict[str, dict[str, Any]]:
    weights, types = getattr(first, "attribute_weights_", {}), getattr(first, "column_types_", {})
    if types or weights:
        return {
            name: ({"type": types[name]} if types else {}) | ({"weight": weights[name]} if name in weights else {})
            for name in types or weights
        }
    names = getattr(first, "feature_names_in_", [f"x{number}" for number in range(first.n_features_in_)])
    return {str(name): {"type": "number"} for name in names}


def summary(explanation: Any, query: int = 0) -> str:
    """One query's explanation, in the terms of the command line."""
    return str(explanation).replace("Query 0", f"Query {query}", 1).replace("to_frame()", "nearkin explain -o FILE")


def as_text(facts: Mapping[str, Any], indent: str = "") -> str:
    """A line for each fact, with its name; those of a group are indented."""
    width, lines = max((len(_short(name)) for name in facts), default=0), []
    for name, value in facts.items():
        if isinstance(value, Mapping) and not indent:
            lines.append(f"{name}\n{as_text(value, '  ')}")
        elif value is not None:
            lines.append(f"{indent}{_short(name):{width}}  {_short(value)}\n")
    return printable("".join(lines))


def _short(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(_short(item) if key == "type" else f"{key} {_short(item)}" for key, item in value.items())
    if isinstance(value, np.ndarray | list | tuple):
        more = f" and {len(value) - _MOST_LISTED:,} more" if len(value) > _MOST_LISTED else ""
        return ", ".join(map(_short, value[:_MOST_LISTED])) + more
    return f"{value:.4g}" if isinstance(value, float) else str(value).replace("\n", " ")
