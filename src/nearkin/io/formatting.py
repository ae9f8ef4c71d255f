"""What a workbook shows beyond its values, which the fast reader skips: merged cells, number formats and errors."""

import posixpath
import re
import zipfile
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

_BUILT_IN_FORMATS = {"9": "%", "10": "%", "46": "[h]:"} | dict.fromkeys(["18", "19", "20", "21", "45", "47"], "h:")
_CHUNK = 2**22
_CELL = re.compile(rb'<(?:\w+:)?c r="([A-Z]+)\d+"([^>]*[^/>])?><')
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+):([A-Z]+\d+)"')
_ERROR = re.compile(rb'r="([A-Z]+\d+)"[^<>]* t="e"')

# A row and a column, counted from 0.
Cell = tuple[int, int]


@dataclass(frozen=True)
class Formatting:
    """``kinds`` has the columns that show a ``percent``, a ``time`` or a ``duration``. ``error`` names a cell."""

    first_column: int
    kinds: dict[int, str | None]
    merged: set[tuple[Cell, Cell]]
    error: str | None


def read_formatting(path: Path, sheet: str) -> Formatting:
    with zipfile.ZipFile(path) as archive:
        formats, merged, error = _kinds_of_styles(archive), set(), None
        with archive.open(_part_of(archive, sheet)) as member:
            text = top = member.read(_CHUNK)
            while True:
                merged |= {(cell_at(first), cell_at(last)) for first, last in _MERGED.findall(text)}
                error = error or (_ERROR.search(text) if b't="e"' in text else None)
                if not (more := member.read(_CHUNK)):
                    break
                text = text[-200:] + more
    # A column's format is that of most of its first numbers.
    seen: dict[int, Counter[str | None]] = defaultdict(Counter)
    for letters, attributes in _CELL.findall(top[: _CHUNK // 4]):
        counts, style = seen[cell_at(letters + b"1")[1]], re.search(rb' s="(\d+)"', attributes)
        if not re.search(rb' t="[^n]', attributes):
            counts[formats.get(int(style[1]) if style else 0)] += 1
    kinds = {column: counts.most_common(1)[0][0] for column, counts in seen.items() if counts}
    return Formatting(min(seen, default=0), kinds, merged, error and error[1].decode())


def cell_at(name: bytes) -> Cell:
    """The position of a cell such as B3."""
    letters = name.rstrip(b"0123456789")
    return int(name[len(letters) :]) - 1, sum((each - 64) * 26**at for at, each in enumerate(reversed(letters))) - 1


def _part_of(archive: zipfile.ZipFile, sheet: str) -> str:
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    ids = {each.get("name"): value for each in sheets for key, value in each.items() if key.endswith("}id")}
    target = {each.get("Id"): each.get("Target", "") for each in links}[ids[sheet]]
    return posixpath.normpath(posixpath.join("/xl", target)).lstrip("/")


def _kinds_of_styles(archive: zipfile.ZipFile) -> dict[int, str | None]:
    if "xl/styles.xml" not in archive.namelist():
        return {}
    styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
    own = {each.get("numFmtId", ""): each.get("formatCode", "") for each in styles.iterfind("{*}numFmts/*")}
    codes = ((_BUILT_IN_FORMATS | own).get(each.get("numFmtId", ""), "") for each in styles.iterfind("{*}cellXfs/*"))
    return dict(enumerate(map(_kind_of_format, codes)))


def _kind_of_format(code: str) -> str | None:
    # Quoted text, escaped characters, colours and locales say nothing of the value.
    code = re.sub(r'"[^"]*"|\\.|\[(?![hms]+\])[^\]]*\]', "", code.lower())
    if "%" in code:
        return "percent"
    return "duration" if "[" in code else "time" if ":" in code and not re.search("[dy]", code) else None
