"""Turn ``--where`` and ``--same`` into a table model's arguments."""

from dataclasses import replace
from typing import Any

import polars as pl

from nearkin.cli.cases import conditions, terms
from nearkin.cli.examples import find_columns
from nearkin.cli.model import Model
from nearkin.data.inference import CELL_KINDS
from nearkin.data.spelling import Spelling
from nearkin.io.options import ReadOptions
from nearkin.io.table import InputError, Sheet


def narrowing(model: Model, where: list[str] | None, same: list[str] | None, options: ReadOptions) -> dict[str, Any]:
    """The keyword arguments that say which stored rows may answer; none if all may."""
    if not (where or same):
        return {}
    if not (model.takes_tables and len(model.steps) == 1):
        raise InputError(f"--where and --same need the rows' own cells, which a {model.name} lacks. Use --method auto.")
    kinds = {name: kind for name, kind in model.final.column_types_.items() if kind != "ignore"}
    stored = Sheet.numbered("The model", pl.DataFrame(schema=dict.fromkeys(kinds, pl.String)))
    spellings = {
        name: replace(model.first_spellings.get(name, Spelling()), kind=CELL_KINDS.get(kind, "text"))
        for name, kind in kinds.items()
    }
    wanted = conditions(terms("--where", where or []), stored, spellings, options)
    return {name: given for name, given in (("where", wanted), ("same", find_columns(stored, same or []))) if given}
