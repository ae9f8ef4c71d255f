"""Read ARFF, the format of Weka and OpenML, in batches of text cells."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from nearkin.data.spelling import Spelling
from nearkin.io.header import check_width
from nearkin.io.options import BATCH_CELLS, ReadOptions
from nearkin.io.table import InputError, Sheet, quoted
from nearkin.io.text import open_lines

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# Commas and spaces both separate values, and a comment runs to the end of its line.
_TOKEN = re.compile(rf"{_QUOTED}|%.*|[{{}}]|[^\s,{{}}%][^\s,{{}}]*")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_NUMERIC = ("numeric", "real", "integer")


def read_arff(path: Path, source: str, options: ReadOptions) -> Iterator[Sheet]:
    """Nominal attributes become categoricals, so that the classes {0,1} are not taken for a quantity."""
    with open_lines(path, source, options.encoding) as lines:
        numbered = enumerate(
            itertools.chain.from_iterable(each.removesuffix("\n").split("\n") for each in iter(lines.block, "")), 1
        )
        rows = ((row, tokens) for row, line in numbered if (tokens := _tokens(line)))
        # Each attribute's name, and its levels or the words of its type.
        attributes: dict[str, list[str]] = {}
        for row, (keyword, *rest) in itertools.takewhile(lambda each: each[1][0].lower() != "@data", rows):
            if (
                keyword.lower() == "@attribute"
                and len(rest) > 1
                and rest[1].lower() in ("{", "string", "date", *_NUMERIC)
            ):
                if attributes.setdefault(_value(rest[0]) or "?", type_ := rest[1:]) is not type_:
                    raise InputError(f"{source}, row {row}: two attributes are named {quoted(_value(rest[0]))}.")
            elif keyword.lower() != "@relation":
                raise InputError(
                    f"{source}, row {row} is neither @data nor a numeric, nominal, string or date @attribute."
                )
        if not attributes:
            raise InputError(f"{source} declares no @attribute.")
        check_width(source, len(attributes))
        spellings = {name: _spelling(declared) for name, declared in attributes.items()}
        types = {name: pl.Categorical if declared[0] == "{" else pl.String for name, declared in attributes.items()}
        # A sparse row leaves out its zeros, which for a nominal attribute stand for the first level.
        zeros = [
            _value(each[1]) if each[0] == "{" and each[1:] else "0" if each[0].lower() in _NUMERIC else None
            for each in attributes.values()
        ]
        while True:
            batch = dict(itertools.islice(rows, max(1, BATCH_CELLS // len(attributes))))
            cells = [_cells(tokens, zeros, f"{source}, row {row}") for row, tokens in batch.items()]
            frame = pl.DataFrame(cells, schema=types, orient="row")
            yield Sheet(source, frame, pl.Series(list(batch), dtype=pl.Int64), spellings=spellings)
            if not batch:
                return


def _tokens(line: str) -> list[str]:
    tokens = _TOKEN.findall(line)
    return tokens[:-1] if tokens and tokens[-1][0] == "%" else tokens


def _value(token: str) -> str | None:
    if len(token) > 1 and token[0] == token[-1] and token[0] in "'\"":
        return re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[1]), token[1:-1])
    return None if token == "?" else token


def _spelling(declared: list[str]) -> Spelling:
    kind = declared[0].lower()
    if kind != "date":
        return Spelling("number", ".") if kind in _NUMERIC else Spelling("text")
    pattern = " ".join(declared[1:]).lstrip("'\"")
    return Spelling(date_order={"d": "dmy", "M": "mdy"}.get(pattern[:1]))


def _cells(tokens: list[str], zeros: list[str | None], place: str) -> list[str | None]:
    if tokens[-3:-2] == ["{"] and len(tokens) > 3:
        raise InputError(f"{place} ends in a weight, which cannot be read. Make the weights an attribute.")
    if tokens[0] != "{":
        if len(tokens) != len(zeros):
            raise InputError(f"{place} has {len(tokens)} values for {len(zeros)} attributes. Quote those with spaces.")
        return list(map(_value, tokens))
    cells, pairs = zeros.copy(), tokens[1:-1]
    if tokens[-1] != "}" or len(pairs) % 2 or not all(at.isdecimal() and int(at) < len(cells) for at in pairs[::2]):
        raise InputError(f"{place} is not a sparse row of positions from 0 to {len(cells) - 1}, each with a value.")
    for at, token in zip(pairs[::2], pairs[1::2], strict=True):
        cells[int(at)] = _value(token)
    return cells
