"""A report is a list of lines and tables. Here it becomes plain text, or HTML for a notebook."""

import html
import textwrap
from typing import Any

import numpy as np

type Report = list[str | list[list[str]]]
"""A table is a list of columns, each of which starts with its title."""

_WIDTH = 100
_LIMITS = {"lower": "2.5%", "upper": "97.5%"}


def as_plain(report: Report) -> str:
    """Long lines are wrapped, and columns are aligned."""
    lines = []
    for part in report:
        if isinstance(part, str):
            indent = " " * (part.find(": ") + 2) * part.startswith("check")
            lines += textwrap.wrap(part, _WIDTH, subsequent_indent=indent) if indent else [part]
        else:
            padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in part]
            lines += ["  ".join(row) for row in zip(*padded, strict=True)]
    return "\n".join(lines)


def as_html(report: Report) -> str:
    """Labels stay text: they are escaped, and a notebook's typesetter is told to skip them."""
    element = lambda tag, text: f"<{tag}>{html.escape(text)}</{tag}>"
    parts = []
    for part in report:
        if isinstance(part, str):
            parts.append(element("p", part))
            continue
        rows = (
            "".join(element("td" if number else "th", cell) for cell in row)
            for number, row in enumerate(zip(*part, strict=True))
        )
        parts.append(f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>")
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def as_text(value: object, digits: int = 4) -> str:
    """A number or a short array, to that many significant digits."""
    formats: Any = {"float_kind": f"{{:.{digits}g}}".format}
    text = np.array2string(np.asarray(value), formatter=formats, threshold=8, separator=", ")
    return " ".join(text.split())


def numbers(columns: dict[str, Any]) -> list[list[str]]:
    """Titled columns, with enough digits in each row to tell its `lower` from its `upper`."""
    lower, upper = (np.ravel(columns[name]).astype(float) for name in _LIMITS)
    with np.errstate(all="ignore"):
        needed = 2 + np.ceil(np.log10(np.maximum(abs(lower), abs(upper)) / (upper - lower)))
    digits = np.clip(np.where(np.isfinite(needed), needed, 0), 4, 8).astype(int)
    shown = lambda name: np.minimum(digits, 4) if name == "sd" else digits
    return [
        [_LIMITS.get(name, name), *map(as_text, np.ravel(x), shown(name), strict=True)]
        for name, x in columns.items()
    ]
