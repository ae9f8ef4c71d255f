"""Pictures of what a model relies on: its columns' weights, and the neighbours behind one prediction."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from sklearn.base import BaseEstimator

from nearkin._arrays import AnyArray
from nearkin.base.conversion import DAY, holds_times, in_seconds, read_times
from nearkin.base.explanation import Explanation
from nearkin.base.validation import check_count
from nearkin.plots import _style as style

_NAMED_NEIGHBORS = 5
# Among more neighbours than this, names would cover the points.
_MOST_NEIGHBORS_FOR_NAMES = 60
_HATCHES = ("", "//", "..", "xx")


def attribute_weights(model: BaseEstimator | Mapping[str, float], *, top: int = 15, ax: Axes | None = None) -> Axes:
    """How much each column counts in the distance, heaviest first.

    Parameters
    ----------
    model : fitted table model, TableEncoder, CaseBase, or dict of weights by column
    top : int
        The most columns to show.
    ax : Axes, optional
    """
    weights = model if isinstance(model, Mapping) else model.attribute_weights_
    names = sorted(weights, key=lambda name: -weights[name])[: check_count("top", top)]
    ax = style.axes(ax)
    bars = ax.barh(range(len(names)), [weights[name] for name in names], color=style.BLUE)
    ax.bar_label(bars, fmt="%.2g", padding=3)
    style.name_ticks(ax.yaxis, names)
    ax.margins(x=0.12, y=0.02)
    ax.invert_yaxis()
    title = f"The {len(names)} heaviest of {len(weights):,} columns" if len(names) < len(weights) else None
    return style.label(ax, "weight in the distance", title=title)


def neighbors(
    explanation: Explanation,
    query: int = 0,
    *,
    target: str = "target",
    classes: Sequence[object] | AnyArray = (),
    top: int = 15,
    ax: Axes | None = None,
) -> Axes:
    """The neighbours behind one prediction.

    For classes, each neighbour's vote, nearest first. For numbers, each neighbour's target against its distance, with
    an area in proportion to its weight; negative weights, which local lines can have, are hollow.

    Parameters
    ----------
    explanation : from a lazy model's ``explain``
    query : int
        Which of the explained queries to draw.
    target : str
        The name to show for the target.
    classes : sequence, optional
        The model's ``classes_``, which give each class the colour that it has in the other plots.
        Without them, labels that are floats or times are drawn as a regressor's targets.
    top : int
        The most votes to draw; the heaviest are kept.
    ax : Axes, optional
    """
    frame, count = explanation.to_frame(), len(explanation.predictions)
    if not {"id", "distance", "target", "weight"} <= set(frame):
        raise ValueError("This plot needs the explanation of a lazy model with one output.")
    if check_count("query", query, minimum=0) >= count:
        raise ValueError(f"query must be below the {count} that were explained; got {query}.")
    frame = frame[(frame["query"] == query) & (frame["weight"] != 0)]
    prediction, ax = explanation.predictions[query], style.axes(ax)
    heaviest = frame.iloc[np.argsort(-frame["weight"].abs().to_numpy(), kind="stable")]
    if not len(classes) and explanation.predictions.dtype.kind == "f":
        number = float(np.ravel(prediction)[0])
        return _draw_numbers(ax, heaviest, number, f"{number:,.6g}", target)
    if not len(classes) and holds_times(explanation.predictions):
        return _draw_times(ax, heaviest, explanation.predictions[[query]].ravel(), target)
    _draw_votes(ax, heaviest, check_count("top", top), classes, target)
    return style.label(ax, "share of the vote", "neighbour (distance)", f"Prediction: {prediction}")


def _draw_votes(ax: Axes, heaviest: pd.DataFrame, top: int, classes: Sequence[object] | AnyArray, target: str) -> None:
    shown = heaviest[:top].sort_values("distance", kind="stable")
    totals = heaviest.groupby("target")["weight"].sum().sort_values(ascending=False, kind="stable")
    known_classes = list(dict.fromkeys([*classes, *sorted(set(shown["target"]))]))
    entries: list[style.Entry] = []
    for name, total in totals[totals.index.isin(shown["target"])].items():
        position, places = known_classes.index(name), np.flatnonzero(shown["target"] == name)
        colour, hatch = style.class_style(position)["color"], _HATCHES[position % len(_HATCHES)]
        bars = ax.barh(places, shown["weight"].iloc[places], color=colour, hatch=hatch, edgecolor="white")
        entries.append((bars, f"{style.plain(name, 16)}: {total:.0%}"))
    pairs = zip(shown["id"], shown["distance"], strict=True)
    style.name_ticks(ax.yaxis, [f"{style.plain(name, 16)} ({distance:.3g})" for name, distance in pairs], 30)
    ax.invert_yaxis()
    style.legend(ax, entries, target, outside=True)


def _draw_times(ax: Axes, heaviest: pd.DataFrame, prediction: AnyArray, target: str) -> Axes:
    """Dates are drawn on an axis of dates, and other times in seconds. ``prediction`` is an array of one cell."""
    predicted = read_times(target, prediction)
    unit = 1.0
    if predicted.spelling.kind == "date":
        unit = DAY
        style.date_ticks(ax.yaxis)
    else:
        target = f"{target} (seconds)"
    heights = in_seconds(read_times(target, heaviest["target"])) / unit
    height = float(in_seconds(predicted)[0]) / unit
    return _draw_numbers(ax, heaviest.assign(target=heights), height, str(pd.Series(prediction)[0]), target)


def _draw_numbers(ax: Axes, heaviest: pd.DataFrame, prediction: float, prediction_text: str, target: str) -> Axes:
    weights = heaviest["weight"].to_numpy()
    # The more neighbours there are, the smaller they are drawn.
    largest_area = min(320, 12_000 / max(1, len(weights)))
    areas = 4 + largest_area * np.abs(weights) / (np.abs(weights).max(initial=0) or 1)
    look: dict[str, Any] = {"edgecolors": style.BLUE, "linewidths": 0.7, "rasterized": len(weights) > 500}
    entries: list[style.Entry] = []
    kinds = [(weights >= 0, style.SKY, "neighbour; area is weight"), (weights < 0, "none", "negative weight")]
    for is_drawn, fill, name in kinds:
        if is_drawn.any():
            rows = heaviest[is_drawn]
            entries.append(
                (ax.scatter(rows["distance"], rows["target"], areas[is_drawn], facecolors=fill, **look), name)
            )
    if len(heaviest) <= _MOST_NEIGHBORS_FOR_NAMES:
        for row in heaviest[["id", "distance", "target"]][:_NAMED_NEIGHBORS].itertuples():
            label, place = style.plain(row.id, 16), (row.distance, row.target)
            ax.annotate(label, place, (8, -3), textcoords="offset points", size=8, parse_math=False)
    entries.append((ax.axhline(prediction, color=style.RED), f"prediction: {prediction_text}"))
    ax.margins(0.12)
    ax.set_xlim(left=-0.03 * ax.get_xlim()[1])
    # The legend needs room above the points.
    bottom, top = ax.get_ylim()
    ax.set_ylim(bottom, top + 0.2 * (top - bottom))
    style.legend(ax, entries)
    return style.label(ax, "distance from the query", target)
