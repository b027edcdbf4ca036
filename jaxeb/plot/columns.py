"""Columns of estimates and their limits, written beside a plot."""

from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

type Column = list[tuple[float, np.ndarray]]
"""Each row's height, and its estimate and limits."""

_GAP = 10  # points
_MOST = 0.6  # of the width of a user's axes


def write_beside(ax: Axes, columns: dict[str | None, Column], any_size: bool) -> None:
    """Write each column in its colour. If the figure makes no room, the axes give up theirs."""
    figure: Any = ax.get_figure()
    points, taken, notes = 72 / figure.dpi, 0.0, []
    place: Any = {"xycoords": ("axes fraction", "data"), "textcoords": "offset points"}
    for colour, column in columns.items():
        style: Any = {"va": "center", "fontsize": "small", "color": colour}
        own = [
            ax.annotate(text, (1, y), (taken + _GAP, 0), **place, **style)
            for y, text in _texts(column, any_size)
        ]
        taken += max((_GAP + points * note.get_window_extent().width for note in own), default=0)
        notes += own
    if not notes or figure.figure.get_layout_engine() is not None:
        return
    box, share = ax.get_position(), taken / (points * ax.bbox.width)
    shrunk = min(_MOST / share, 1)
    for note in notes:
        note.set(fontsize=shrunk * float(note.get_fontsize()), x=shrunk * note.xyann[0])
    ax.set_position((box.x0, box.y0, (1 - shrunk * share) * box.width, box.height))
    ax.set_in_layout(True)  # so that a later `tight_layout` still counts it


def _texts(column: Column, any_size: bool) -> list[tuple[float, str]]:
    """With enough decimals to tell the limits apart."""
    widths = np.array([np.ptp(row) if np.isfinite(row).all() else 0 for _, row in column])
    needed = 1 - np.floor(np.log10(np.where(widths > 0, widths, np.inf)))
    usual = np.median(needed[widths > 0]) + 1 if widths.any() else np.inf
    texts = []
    for (y, row), decimals in zip(column, np.maximum(needed, max(usual, 0)), strict=True):
        plain = decimals <= 7 and not any_size and abs(row[0]) < 1e7
        form = f"z.{int(decimals)}f" if plain else ".4g"
        estimate, lower, upper = (format(x, form) for x in row)
        if not np.isinf(row[1:]).all():
            texts.append(
                (y, f"{estimate}  [{lower}, {upper}]".replace("-", "−").replace("inf", "∞"))
            )
    return texts
