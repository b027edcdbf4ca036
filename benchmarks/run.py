"""Run a benchmark or a study by name, or list them: python benchmarks/run.py [NAME [ARGUMENT ...]]

`all` runs each with its default arguments, in a process of its own so that first calls are cold.
"""

import ast
import subprocess
import sys
from pathlib import Path


def scripts():
    """Those of this folder's files that can be run, by name."""
    others = sorted(set(Path(__file__).parent.glob("*.py")) - {Path(__file__)})
    return {path.stem: path for path in others if '"__main__"' in path.read_text()}


def main(name=None, *arguments):
    known = scripts()
    if name != "all" and name not in known:
        for stem, path in known.items():
            print(f"{stem:22}{ast.get_docstring(ast.parse(path.read_text())).splitlines()[0]}")
        return name is not None
    chosen = known.values() if name == "all" else [known[name]]
    return max(subprocess.run([sys.executable, path, *arguments]).returncode for path in chosen)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
