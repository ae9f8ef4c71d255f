"""Colours, axes and labels that all the plots share.

The colours are Okabe and Ito's, and classes differ by marker as well. Labels are never parsed as mathematics, so a
column called ``cost ($) / day ($)`` is drawn as typed.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PathCollection
from matplotlib.colors import to_rgb
from matplotlib.container import Container
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from nearkin._arrays import AnyArray, FloatArray
from nearkin._errors import printable

BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
RED = "#d55e00"
PURPLE = "#cc79a7"
SKY = "#56b4e9"
YELLOW = "#f0e442"
INK = "#222222"
GREY = "#8a8a8a"
SEQUENTIAL = "viridis"
DIVERGING = "RdBu_r"
FIGURE_SIZE = (6.0, 4.2)

_CLASS_COLOURS = (BLUE, ORANGE, GREEN, PURPLE, SKY, RED, YELLOW, INK)
# There are nine markers and eight colours, so no pair of them repeats within 72 classes.
_CLASS_MARKERS = "os^DvPX<>"
_MANY_POINTS = 500
# A legend gains a column for each further run of this many entries.
_ENTRIES_PER_COLUMN = 16

# What a legend shows, and its name.
Entry = tuple[Artist | Container, object]


def axes(ax: Axes | None) -> Axes:
    """The given axes, or those of a new figure, without the upper and right frame lines."""
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=FIGURE_SIZE, layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def plain(value: object, width: int = 56) -> str:
    """A value as one printable line of at most ``width`` characters."""
    text = "".join(character if character.isprintable() else " " for character in printable(str(value)))
    if len(text) <= width:
        return text
    # Long names often differ only at their ends.
    tail = width // 3
    return f"{text[: width - tail - 1]}…{text[-tail:]}"


def label(ax: Axes, x: object = None, y: object = None, title: object = None) -> Axes:
    """Name the axes and the plot."""
    if x is not None:
        ax.set_xlabel(plain(x), parse_math=False)
    if y is not None:
        ax.set_ylabel(plain(y, 44), parse_math=False)
    if title is not None:
        ax.set_title(plain(title), parse_math=False, fontsize="medium")
    return ax


def name_ticks(axis: Axis, names: Sequence[object], width: int = 26, **text: Any) -> None:
    """Put a name at each of the positions 0, 1, 2..."""
    axis.set_ticks(range(len(names)), [plain(name, width) for name in names], parse_math=False, **text)


def log_ticks(ax: Axes) -> None:
    """A logarithmic horizontal axis whose ticks are ordinary numbers."""
    ax.set_xscale("log")
    low, high = ax.get_xlim()
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 400 * low else (1,)))
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.7g}"))
    ax.xaxis.set_minor_formatter(NullFormatter())


def date_ticks(axis: Axis) -> None:
    """Show an axis of days since 1970 as dates."""
    axis.set_major_locator(locator := AutoDateLocator())
    axis.set_major_formatter(ConciseDateFormatter(locator))


def legend(
    ax: Axes, entries: Sequence[Entry], title: object = None, *, outside: bool = False, columns: int = 1
) -> None:
    """A legend of (artist, name) pairs; ``outside`` puts it to the right of a plot that has no empty corner."""
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1.0, 1.0), "frameon": False} if outside else {}
    # Names are set afterwards, because matplotlib hides those that start with an underscore.
    box = ax.legend(
        [artist for artist, _ in entries],
        ["-"] * len(entries),
        fontsize="small",
        title_fontsize="small",
        title=None if title is None else plain(title, 22),
        ncols=columns + (len(entries) - 1) // _ENTRIES_PER_COLUMN,
        **place,
    )
    for text, (_, name) in zip(box.get_texts(), entries, strict=True):
        text.set(text=plain(name, 22 if outside else 44), parse_math=False)
    box.get_title().set_parse_math(False)
    for handle in box.legend_handles:
        if isinstance(handle, PathCollection):
            handle.set_sizes([30])


def legend_entries(ax: Axes) -> list[Entry]:
    """The entries of the axes' legend so far, so that a further drawing can add its own."""
    box = ax.get_legend()
    if box is None:
        return []
    pairs = zip(box.legend_handles, box.get_texts(), strict=True)
    return [(handle, text.get_text()) for handle, text in pairs if handle is not None]


def colour_bar(ax: Axes, colours: ScalarMappable, name: object, extend: str = "neither") -> None:
    """A labelled scale beside the axes, as tall as they are drawn."""
    bar = ax.figure.colorbar(colours, cax=ax.inset_axes((1.03, 0, 0.035, 1)), extend=extend)
    bar.set_label(plain(name, 44), parse_math=False)
    bar.outline.set_visible(False)


def class_style(position: int) -> dict[str, Any]:
    """The colour and marker of a class."""
    return {
        "color": _CLASS_COLOURS[position % len(_CLASS_COLOURS)],
        "marker": _CLASS_MARKERS[position % len(_CLASS_MARKERS)],
    }


def scatter_classes(ax: Axes, points: FloatArray, labels: AnyArray, classes: AnyArray) -> list[Entry]:
    """Draw each point in the colour and marker of its class, and return the classes' entries for a legend."""
    entries: list[Entry] = []
    for position, name in enumerate(classes):
        own = points[labels == name]
        look = class_style(position) | dots(len(points))
        entries.append((ax.scatter(own[:, 0], own[:, 1], zorder=2, **look), name))
    return entries


def class_tints(count: int) -> FloatArray:
    """Pale RGB versions of the class colours, for regions behind the markers."""
    colours = np.array([to_rgb(class_style(position)["color"]) for position in range(count)])
    return 0.68 + 0.32 * colours  # This mixes them with 68% white.


def dots(count: int, edge: str = "white") -> dict[str, Any]:
    """Scatter options under which ``count`` points stay legible, and a vector file stays small."""
    if count <= _MANY_POINTS:
        edge_width = 0.5
    elif edge != "white" and count <= 10 * _MANY_POINTS:
        edge_width = 0.25
    else:
        edge_width = 0.0
    return {
        "s": float(np.clip(450 / np.sqrt(max(count, 1)), 3, 30)),
        "edgecolors": edge,
        "linewidths": edge_width,
        "rasterized": count > _MANY_POINTS,
    }
