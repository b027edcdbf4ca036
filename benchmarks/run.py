"""Run a benchmark or a study by name, or list them: python benchmarks/run.py [NAME [ARGUMENT ...]]

`all` runs each with its default arguments, in a process of its own so that first calls are cold.
"""

import ast
import subprocess
import sys
from pathlib import Path

SUPPORT = {"baselines", "features", "harness", "r_bridge", "run", "sweep_tables"}


def main(name=None, *arguments):
    paths = sorted(Path(__file__).parent.glob("*.py"))
    known = {path.stem: path for path in paths if path.stem not in SUPPORT}
    if name != "all" and name not in known:
        for stem, path in known.items():
            print(f"{stem:22}{ast.get_docstring(ast.parse(path.read_text())).splitlines()[0]}")
        return name is not None
    chosen = known.values() if name == "all" else [known[name]]
    return max(subprocess.run([sys.executable, path, *arguments]).returncode for path in chosen)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
