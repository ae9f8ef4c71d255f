"""Dates and times in their common spellings."""

import polars as pl

_TIME = r"(?i)(?:T|,? +)(\d{1,2}:\d\d.*)$"
_ZONE = r"(?i) ?(Z|UTC|GMT)$"
_NUMERIC = r"^(\d{1,2}[-/]\d{1,2}[-/](\d\d){1,2}|\d{1,2}\. ?\d{1,2}\. ?\d{4}|\d\d\.\d\d\.\d\d)$"
_DAY_AND_MONTH = {"dmy": "%d %m", "mdy": "%m %d"}
# The shape is checked first, since %Y would take the 24 of 1/2/24 for a year of antiquity.
_UNAMBIGUOUS = {
    r"^\d{4}[-/.]\d{1,2}[-/.]\d{1,2}$": "%Y %m %d",
    r"^\d{1,2}\.?[-/ ][A-Za-z]{3,9}\.?,?[-/ ]\d{4}$": "%d %B %Y",
    r"^\d{1,2}[-/ ][A-Za-z]{3,9}[-/ ]\d\d$": "%d %B %y",
    r"^[A-Za-z]{3,9}\.? \d{1,2},? \d{4}$": "%B %d %Y",
}
_CLOCKS = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p", "%H:%M:%S%.f%#z", "%H:%M%#z")


def look_like_dates(cells: pl.Series) -> pl.Series:
    """Cells that have the shape of a date, whether or not the calendar has such a day."""
    return _days(cells).str.contains("|".join([_NUMERIC, *_UNAMBIGUOUS])).fill_null(False)


def parse_dates(cells: pl.Series, order: str) -> pl.Series:
    """Dates, or times in UTC where any cell has a time; null for each cell that is neither."""
    days = _days(cells)
    fields = days.str.replace_all("[-/., ]+", " ")
    numeric, long_year = days.str.contains(_NUMERIC), days.str.contains(r"\d{4}$")
    spellings = [(days.str.contains(shape), spelling) for shape, spelling in _UNAMBIGUOUS.items()]
    spellings += [
        (numeric & long_year, f"{_DAY_AND_MONTH[order]} %Y"),
        (numeric & ~long_year, f"{_DAY_AND_MONTH[order]} %y"),
    ]
    dates = pl.repeat(None, len(cells), dtype=pl.Date, eager=True)
    for fits, spelling in spellings:
        if fits.any():
            dates = fields.str.to_date(spelling, strict=False).zip_with(fits.fill_null(False), dates)

    clock = cells.str.extract(_TIME).str.replace(_ZONE, "")
    if clock.null_count() == len(clock):
        return dates
    stamps = dates.cast(pl.String) + " " + clock.fill_null("00:00")
    times = pl.repeat(None, len(cells), dtype=pl.Datetime("us"), eager=True)
    for spelling in _CLOCKS:
        if times.null_count() > stamps.null_count():
            parsed = stamps.str.to_datetime(f"%Y-%m-%d {spelling}", time_unit="us", strict=False)
            times = times.fill_null(parsed.dt.replace_time_zone(None))
    return times


def evident_date_order(cells: pl.Series) -> str | None:
    """``dmy`` or ``mdy``, if more cells are dates in one order than in the other, or if they are written with dots."""
    numeric = cells.filter(_days(cells).str.contains(_NUMERIC)).unique()
    if numeric.is_empty():
        return None
    lead = parse_dates(numeric, "mdy").null_count() - parse_dates(numeric, "dmy").null_count()
    if lead:
        return "dmy" if lead > 0 else "mdy"
    return "dmy" if _days(numeric).str.contains(".", literal=True).all() else None


def _days(cells: pl.Series) -> pl.Series:
    return cells.str.replace(_TIME, "")
