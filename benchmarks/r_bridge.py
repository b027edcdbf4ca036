"""Running the R peers. `Rscript` is looked for on the path, and then in $RSCRIPT."""

import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np


@functools.cache
def rscript(package):
    """An `Rscript` that has the package, or None."""
    for command in filter(shutil.which, ["Rscript", os.environ.get("RSCRIPT", "Rscript")]):
        if not subprocess.run(
            [command, "-e", f"library({package})"], capture_output=True
        ).returncode:
            return command
    print(f"{package} is not installed")
    return None


def evaluate(package, setup, expressions, **vectors):
    """The value of each R expression, or None if the package is not installed.

    `vectors` are flattened row by row, and have their names in `setup` and the expressions.
    """
    if not rscript(package):
        return None
    with tempfile.TemporaryDirectory() as folder:
        lines = [f"suppressMessages(library({package}))"]
        for name, values in vectors.items():
            np.asarray(values, float).tofile(Path(folder, name))
            lines.append(f'{name} <- readBin("{name}", "double", {np.size(values)})')
        lines.append(setup)
        lines += [f'writeBin(as.double(unlist({x})), "{i}")' for i, x in enumerate(expressions)]
        Path(folder, "job.R").write_text("\n".join(lines))
        subprocess.run(
            [rscript(package), "job.R"], cwd=folder, check=True, stdout=subprocess.DEVNULL
        )
        return [np.fromfile(Path(folder, str(i))) for i in range(len(expressions))]


def time_job(package, setup, **vectors):
    """The fastest time of the `job()` that `setup` defines, and its result."""
    repeated = """
    times <- c()
    while ((length(times) < 3 && sum(times) < 1.5) || (length(times) < 2 && sum(times) < 20))
      times <- c(times, system.time(result <- job())[["elapsed"]])
    """
    seconds, result = evaluate(package, setup + repeated, ["min(times)", "result"], **vectors)
    return seconds[0], result
