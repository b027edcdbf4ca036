"""Every example runs from start to finish, as a user would run it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(name, folder):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "MPLBACKEND": "Agg"}
    command = [sys.executable, "-W", "error::RuntimeWarning", ROOT / "examples" / name]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "examples").glob("*.py")))
def test_example(name, tmp_path):
    output = run(name, tmp_path)
    assert output
    if name in ("quickstart.py", "student_t_prior.py"):
        worse, better = map(float, re.findall(r"(\d\.\d+)$", output, re.MULTILINE)[-2:])
        assert better < worse
