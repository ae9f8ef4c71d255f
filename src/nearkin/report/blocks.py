"""The parts that a page is made of. All their text is plain, and is escaped by the template."""

import base64
import datetime
import io
import numbers
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from nearkin.plots._style import plain

_FIGURE_WIDTH = 4.8
_LONGEST_CELL = 160
# Text stays text, so that the reader's fonts supply any script. The salt makes the markup repeatable.
_DRAWING: Any = {"svg.fonttype": "none", "svg.hashsalt": "nearkin", "font.family": ["DejaVu Sans", "sans-serif"]}


@dataclass(frozen=True)
class Picture:
    source: str
    description: str


@dataclass(frozen=True)
class Grid:
    """A table. The row at ``marked`` is emphasised."""

    headings: Sequence[str]
    rows: Sequence[Sequence[object]]
    marked: int | None = None

    @property
    def numeric(self) -> list[bool]:
        """Which columns hold numbers."""
        columns = list(zip(*self.rows, strict=True))
        return [any(isinstance(each, numbers.Real | Figures) for each in column) for column in columns]


class Figures(str):
    """Numbers that are already formatted."""


@dataclass(frozen=True)
class Section:
    title: str
    paragraphs: Sequence[str] = ()
    pictures: Sequence[Picture] = ()
    grid: Grid | None = None
    notes: Sequence[str] = ()
    parts: Sequence["Section"] = ()


def picture(
    description: str, plot: Callable[..., object], *arguments: object, height: float = 3.5, **options: object
) -> Picture:
    """A plot as an SVG image in a data address. Nothing in an image can run, or reach the rest of the page."""
    with matplotlib.style.context(["default", _DRAWING]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        figure, drawn = Figure((_FIGURE_WIDTH, height), layout="constrained"), io.BytesIO()
        plot(*arguments, ax=figure.add_subplot(), **options)
        # Laid out here, since savefig would draw the whole figure a second time to do it.
        ConstrainedLayoutEngine().execute(figure)
        figure.set_layout_engine(None)
        edges = figure.get_tightbbox().padded(0.1)
        figure.savefig(drawn, format="svg", dpi=150, metadata={"Date": None, "Creator": None}, bbox_inches=edges)
    return Picture(f"data:image/svg+xml;base64,{base64.b64encode(drawn.getvalue()).decode()}", description)


def cell(value: object) -> str:
    """A value as short text."""
    if pd.isna(value):
        return "–"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.5g}"
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return plain(value, _LONGEST_CELL)


def rounded(value: float) -> Figures:
    """A measured quantity, to about three digits."""
    if not np.isfinite(value):
        return Figures("–" if np.isnan(value) else "unbounded")
    return Figures(f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value:.3g}")


def listed(names: Sequence[object]) -> str:
    """Names in quotes, as in a sentence."""
    quoted = [f"“{plain(name)}”" for name in names]
    return " and ".join(filter(None, [", ".join(quoted[:-1]), *quoted[-1:]]))
