"""The work of ``add``, ``remove``, ``refit`` and ``info``: change a model file under a lock, or describe it."""

import contextlib
import stat
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from nearkin._arrays import AnyArray
from nearkin._errors import CellWarning, InputError, printable, quoted
from nearkin.cli import terminal
from nearkin.cli.model import Model, StoredRows
from nearkin.cli.output import check_outputs, write_json
from nearkin.cli.training_data import (
    Roles,
    as_y,
    read_known_labels,
    read_like,
    read_several_targets,
    row_arguments,
    row_ids,
    rows_with_targets,
    typed_ids,
)
from nearkin.data.inference import checked_levels
from nearkin.data.reader import Reader
from nearkin.data.table import Column, Table, matching_columns
from nearkin.io.reading import format_of

_MAX_LISTED = 30


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other commands from writing the file. The system drops the lock if this process dies."""
    real = path.resolve()
    # Whoever may change the model must be able to take its lock.
    lock = FileLock(real.with_name(f".{real.name}.lock"), mode=stat.S_IMODE(real.stat().st_mode) | 0o600)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        terminal.note(f"Waiting for another command to finish with {path}.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def check_model_output(path: Path, inputs: list[Path | None]) -> None:
    check_outputs([path], inputs)
    if format_of(path) or str(path) == "-":
        raise InputError(f"{path} is a name for a table. A model's name ends in .nearkin.")


def save(model: Model, path: Path) -> None:
    """Save a new model, but not while another command is changing the file that it replaces."""
    with locked(path) if path.is_file() else contextlib.nullcontext():
        model.save(path)


@contextlib.contextmanager
def changing(path: Path) -> Iterator[Model]:
    """Load a model under its lock, and save it if the block ends without an error."""
    path.stat()  # A missing file is reported under the name that the user typed.
    with locked(path):
        model = Model.load(path)
        model.require("remove", "have rows added or removed; fit it again")
        yield model
        model.save(path)


def add_rows(model: Model, table: Table, given: Roles, upsert: bool) -> list[Any]:
    """Store a table's rows, and return their ids. Roles that are not ``given`` are those that the model remembers."""
    model.require("add", "take rows from the command line")
    roles = replace(model.roles, **{role: name for role, name in vars(given).items() if name})
    # A model that was saved from Python has no roles, but may name its id column itself.
    id_column = roles.id_column or getattr(model.steps[0], "id_column", None)
    roles = replace(roles, id_column=id_column).found_in(table)
    targets = _read_targets(model, table, roles.targets) if hasattr(model.final, "predict") else []
    has_target = rows_with_targets(table, targets)
    table = table.take(has_target)
    targets = [column.take(has_target) for column in targets]
    ids = _new_ids(model, table, roles.id_column, upsert)
    arguments = row_arguments(table, roles)

    store = model.final.upsert if upsert else model.final.add
    y = as_y(targets) if targets else None
    if model.stored_rows is None or ids is None:
        with table.locating():
            store(replace(model, roles=roles).inputs(table), y, ids=ids, **arguments)
    else:
        names = list(model.stored_rows.features.columns)
        features = read_like(table.matched(names, required=names), model.spellings, names)
        # The encoder would warn of new categories, which it is about to learn.
        with table.locating(), warnings.catch_warnings(action="ignore", category=CellWarning):
            store(model.inputs(features), y, ids=ids, **arguments)
            _check_ordered_levels(model, features)
        _update_stored_rows(model, model.stored_rows.added(features, targets, ids, arguments))
    return (model.final.ids_[-table.rows :] if ids is None else ids).tolist()


def _check_ordered_levels(model: Model, features: Table) -> None:
    """A new level has no place among ordered ones. It is refused here, where its row in the file is known."""
    assert model.stored_rows is not None
    declared = model.steps[0].column_types or {}
    for name, stored in model.stored_rows.features.columns.items():
        levels = declared.get(name, stored.order)
        if isinstance(levels, list | tuple):
            checked_levels(features[name], levels)


def _read_targets(model: Model, table: Table, names: Sequence[str]) -> list[Column]:
    """The targets, read as those of the training table were."""
    if not names:
        raise InputError("The model does not say which column it predicts. Name it with --target.")
    like = {name: model.spellings[match] for name in names for match in matching_columns(name, model.spellings)}
    reader = Reader(table, like)
    if len(names) > 1:
        return read_several_targets(reader, names)
    if model.has_classes:
        return [read_known_labels(reader, names[0], np.ravel(model.final.classes_).tolist())]
    return [reader.read_quantity(names[0])]


def _new_ids(model: Model, table: Table, id_column: str | None, upsert: bool) -> AnyArray | None:
    """The ids of rows to be stored, or None if the model is to number them."""
    if id_column is None:
        if upsert:
            raise InputError("--upsert finds rows by their ids. Name the column of ids with --id.")
        return None if model.stored_rows is None else model.stored_rows.next_id + np.arange(table.rows)
    ids = row_ids(table, id_column, like=model.final.ids_)
    taken = set() if upsert else set(model.final.ids_.tolist())
    for row, each in enumerate(ids.tolist()):
        if each in taken:
            raise InputError(
                f"{table.place(row, id_column)}: the id {quoted(each)} is in the model already. "
                "Give --upsert to replace that row."
            )
    return ids


def remove_rows(model: Model, words: list[str]) -> list[Any]:
    """Forget the rows whose ids the user typed as ``words``, and return the ids in the model's own type."""
    ids = typed_ids(list(dict.fromkeys(words)), like=model.final.ids_)
    model.final.remove(ids)
    if model.stored_rows is not None:
        _update_stored_rows(model, model.stored_rows)
    elif len(model.steps) > 1:
        terminal.note(
            "This file lacks its rows' cells, so the encoder still names their categories and words. "
            "To be rid of those, make the file again with nearkin fit."
        )
    return ids.tolist()


def _update_stored_rows(model: Model, rows: StoredRows) -> None:
    """Keep the cells of the rows that the model now holds. If their categories or words changed, fit it again."""
    assert model.stored_rows is not None
    words_before = model.stored_rows.words()
    model.stored_rows = rows.only(model.final.ids_)
    if model.stored_rows.words() != words_before:
        model.estimator = model.stored_rows.fit_again(model.estimator, keep_weights=True)


def refit(model: Model) -> None:
    with terminal.progress("Fitting"):
        if model.stored_rows is not None:
            model.estimator = model.stored_rows.fit_again(model.estimator, keep_weights=False)
        else:
            model.require("refit", "be fitted again from its own rows")
            model.final.refit()


def report_change(path: Path, model: Model, verb: str, ids: list[Any], as_json: bool) -> None:
    rows = len(model.final.ids_)
    if as_json:
        is_stale = bool(getattr(model.final, "calibration_stale_", False))
        write_json({verb: len(ids), "ids": ids, "rows": rows, "calibration_stale": is_stale})
    else:
        terminal.say(f"{verb.capitalize()} {terminal.counted(len(ids))}; {path} now holds {rows:,}.")


def describe(model: Model) -> dict[str, Any]:
    """What a model holds, as plain values."""
    first, final, roles = model.steps[0], model.final, model.roles
    facts: dict[str, Any] = {"model": " > ".join(type(step).__name__ for step in model.steps)}
    if hasattr(final, "predict"):
        facts["task"] = "classification" if model.has_classes else "regression"
        facts["target"] = model.target
    if hasattr(final, "ids_"):
        facts["rows"] = len(final.ids_)
        facts["id_column"] = roles.id_column or getattr(first, "id_column", None)
    remembered = {
        "group": roles.group,
        "row_weight": roles.row_weight,
        "exposure": roles.exposure,
        "within": model.within,
    }
    facts |= {name: value for name, value in remembered.items() if value}
    if model.has_classes:
        facts["classes"] = final.classes_
    if hasattr(final, "calibration_stale_"):
        facts["calibration_stale"] = final.calibration_stale_
    if hasattr(final, "get_params"):
        facts["settings"] = _settings(final)
    facts["columns"] = _columns(first)
    return facts


def _settings(estimator: Any) -> dict[str, Any]:
    """The estimator's arguments, apart from those that the columns show. An "auto" is shown as what it came to."""
    settings = {}
    for name, value in estimator.get_params(deep=False).items():
        if value is not None and name not in ("attribute_weights", "column_types", "id_column"):
            is_auto = isinstance(value, str) and value == "auto"
            settings[name] = getattr(estimator, f"{name}_", value) if is_auto else value
    return settings


def _columns(estimator: Any) -> dict[str, dict[str, Any]]:
    columns = {name: {"type": kind} for name, kind in getattr(estimator, "column_types_", {}).items()}
    for name, weight in getattr(estimator, "attribute_weights_", {}).items():
        columns.setdefault(name, {})["weight"] = weight
    if columns:
        return columns
    names = getattr(estimator, "feature_names_in_", [f"x{number}" for number in range(estimator.n_features_in_)])
    return {str(name): {"type": "number"} for name in names}


def facts_as_text(facts: Mapping[str, Any], indent: str = "") -> str:
    """A line for each fact, with its name. The facts of a group are indented."""
    width = max((len(_brief(name)) for name in facts), default=0)
    lines = []
    for name, value in facts.items():
        if isinstance(value, Mapping) and not indent:
            lines.append(f"{name}\n{facts_as_text(value, '  ')}")
        elif value is not None:
            lines.append(f"{indent}{_brief(name):{width}}  {_brief(value)}\n")
    return printable("".join(lines))


def _brief(value: Any) -> str:
    """A value on one line."""
    if isinstance(value, Mapping):
        return ", ".join(_brief(item) if key == "type" else f"{key} {_brief(item)}" for key, item in value.items())
    if isinstance(value, np.ndarray | list | tuple):
        more = f" and {len(value) - _MAX_LISTED:,} more" if len(value) > _MAX_LISTED else ""
        return ", ".join(map(_brief, value[:_MAX_LISTED])) + more
    return f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).splitlines())
