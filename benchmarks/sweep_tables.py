"""The rows that `sweep.py` measures, as Markdown."""

import math


def _rounded(value):
    return f"{float(f'{value:.2g}'):,g}" if math.isfinite(value) else ""


def _figure(rows, name, size="batch", call="plain", precision="float32", key="steady"):
    """NaN for a cell that was not run."""
    cell = [name, size, call, precision]
    return next((row.get(key, math.nan) for row in rows if list(row["cell"]) == cell), math.nan)


def line_for(row, rows):
    """One cell. Every way of calling a feature is compared with the same baseline."""
    name, size, _, precision = row["cell"]
    ratio = _figure(rows, name, size, "plain", precision, "peer") / row["steady"]
    figures = (
        f"{row['first']:.1f} s | {row['steady'] * 1e3:,.2f} ms | {row['cores']:.1f} | "
        f"{row['memory'] / 2**20:.0f} MiB | {_rounded(ratio)}"
    )
    return f"| {' | '.join(row['cell'])} | {figures} |"


def _by_size(figure):
    columns = {}
    for size in ("tiny", "batch", "few", "long"):
        columns[f"{size}, ms"] = 1e3 * figure(size)
        columns[f"{size}, ratio"] = figure(size, key="peer") / figure(size)
    return columns


def _by_call(figure):
    return {
        "First call, s": figure(key="first"),
        "Peak, MiB": figure(key="memory") / 2**20,
        "`jit`": figure(call="jit") / figure(),
        "`vmap`": figure(call="vmap") / figure(),
        "Long table": figure(call="table") / figure(),
        "float64": figure(precision="float64") / figure(),
        "`grad` over `jit`": figure(call="grad") / figure(call="jit"),
        "tiny: direct over `jit`": figure("tiny") / figure("tiny", "jit"),
    }


def summaries(rows):
    """A line per feature: its direct call at each size, and then the batch's other calls."""
    lines = []
    for columns_for in (_by_size, _by_call):
        titles = ["Feature", *columns_for(lambda *cell, **which: math.nan)]
        lines += ["", f"| {' | '.join(titles)} |", "|---" * len(titles) + "|"]
        for name in dict.fromkeys(row["cell"][0] for row in rows):
            columns = columns_for(
                lambda *cell, name=name, **which: _figure(rows, name, *cell, **which)
            )
            lines.append(f"| {' | '.join([name, *map(_rounded, columns.values())])} |")
    return "\n".join(lines)
