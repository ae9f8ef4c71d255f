"""Numbers as people write them: either decimal mark, thousands groups, currency and percent signs."""

import polars as pl

_SIGNS = r"^([-+]?)[$€£¥] ?| ?[$€£¥%]$"


def _pattern(decimal: str, group: str) -> str:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}([{group} '’][0-9]{{3}})+|[1-9][0-9]?(,[0-9]{{2}})+[{group}][0-9]{{3}}"
    return rf"^[-+]?(({whole})([{decimal}][0-9]*)?|[{decimal}][0-9]+)([eE][-+]?[0-9]+)?$"


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def parse_numbers(cells: pl.Series, decimal: str) -> pl.Series:
    """Floats, and null for each cell that is not a number with that decimal mark."""
    if decimal == ".":
        plain = cells.cast(pl.Float64, strict=False)
        if plain.null_count() == cells.null_count():
            return plain
    tidy = _tidy(cells)
    digits = tidy.str.replace_all("[, '’]" if decimal == "." else "[. '’]", "").str.replace(",", ".", literal=True)
    return digits.set(~tidy.str.contains(_PATTERNS[decimal]).fill_null(True), None).cast(pl.Float64, strict=False)


def evident_decimal_mark(cells: pl.Series) -> str | None:
    """The mark of most of the cells that are numbers under only one of the two."""
    tidy = _tidy(cells.filter(cells.str.contains("[.,]")))
    lead = sum(sign * int(tidy.str.contains(_PATTERNS[mark]).sum()) for mark, sign in ((".", 1), (",", -1)))
    return None if not lead else "." if lead > 0 else ","


def ambiguous_numbers(cells: pl.Series, mark: str) -> pl.Series:
    """Cells such as 1,234, in which ``mark`` could be a decimal mark or could group thousands."""
    return cells.str.contains(rf"^[^\d.,]{{0,3}}[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}\s?[$€£¥%]?$").fill_null(False)


def _tidy(cells: pl.Series) -> pl.Series:
    return cells.str.normalize("NFKC").str.replace_all("−", "-", literal=True).str.replace_all(_SIGNS, "${1}")
