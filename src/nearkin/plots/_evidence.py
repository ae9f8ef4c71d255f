"""Pictures of what a model goes by: its columns, and the neighbours behind one prediction."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from sklearn.base import BaseEstimator

from nearkin._arrays import AnyArray
from nearkin.base.explanation import Explanation
from nearkin.base.validation import check_count
from nearkin.plots import _style as style

_NAMED_NEIGHBORS = 5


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
    ax.bar_label(ax.barh(range(len(names)), [weights[name] for name in names], color=style.BLUE), fmt="%.2g", padding=3)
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
    top : int
        The most votes to draw; the heaviest are kept.
    ax : Axes, optional
    """
    frame, count = explanation.to_frame(), len(explanation.predictions)
    if not {"id", "distance", "target", "weight"} <= set(frame):
        raise ValueError("This plot needs the explanation of a lazy model with one output.")
    if check_count("query", query, 0) >= count:
        raise ValueError(f"query must be below the {count} that were explained; got {query}.")
    frame = frame[(frame["query"] == query) & (frame["weight"] != 0)]
    prediction, ax = explanation.predictions[query], style.axes(ax)
    heaviest = frame.iloc[np.argsort(-frame["weight"].abs().to_numpy(), kind="stable")]
    if explanation.predictions.dtype.kind == "f":
        return _draw_numbers(ax, heaviest, float(np.ravel(prediction)[0]), target)
    shown, entries = heaviest[: check_count("top", top)].sort_values("distance", kind="stable"), []
    totals = frame.groupby("target")["weight"].sum().sort_values(ascending=False, kind="stable")
    order = list(dict.fromkeys([*classes, *sorted(set(shown["target"]))]))
    for name, total in totals[totals.index.isin(shown["target"])].items():
        position = order.index(name)
        own, colour = np.flatnonzero(shown["target"] == name), style.class_style(position)["color"]
        bars = ax.barh(own, shown["weight"].iloc[own], color=colour, hatch=["", "//", "..", "xx"][position % 4], ec="w")
        entries.append((bars, f"{style.plain(name, 16)}: {total:.0%}"))
    pairs = zip(shown["id"], shown["distance"], strict=True)
    style.name_ticks(ax.yaxis, [f"{style.plain(name, 16)} ({distance:.3g})" for name, distance in pairs], 30)
    ax.invert_yaxis()
    style.legend(ax, entries, target, outside=True)
    return style.label(ax, "share of the vote", "neighbour (distance)", f"Prediction: {prediction}")


def _draw_numbers(ax: Axes, frame: pd.DataFrame, prediction: float, target: str) -> Axes:
    weights = frame["weight"].to_numpy()
    sizes = 4 + min(320, 12_000 / max(1, len(frame))) * np.abs(weights) / (np.abs(weights).max(initial=0) or 1)
    entries: list[style.Entry] = []
    for own, fill, name in (
        (weights >= 0, style.SKY, "neighbour; area is weight"),
        (weights < 0, "none", "negative weight"),
    ):
        if own.any():
            look: dict[str, Any] = {
                "facecolors": fill,
                "edgecolors": style.BLUE,
                "linewidths": 0.7,
                "rasterized": len(frame) > 500,
            }
            entries.append((ax.scatter(frame["distance"][own], frame["target"][own], sizes[own], **look), name))
    for name, *place in frame[["id", "distance", "target"]][: _NAMED_NEIGHBORS * (len(frame) <= 60)].to_numpy(object):
        ax.annotate(style.plain(name, 16), tuple(place), (8, -3), textcoords="offset points", size=8, parse_math=False)
    entries.append((ax.axhline(prediction, color=style.RED), f"prediction: {prediction:,.6g}"))
    ax.margins(0.12)
    ax.set_xlim(left=-0.03 * ax.get_xlim()[1])
    bottom, top = ax.get_ylim()
    ax.set_ylim(bottom, top + 0.2 * (top - bottom))  # Room for the legend.
    style.legend(ax, entries)
    return style.label(ax, "distance from the query", target)
