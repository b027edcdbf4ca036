"""Every example runs from start to finish, as a user would run it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent


def run(name, folder):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "MPLBACKEND": "Agg"}
    command = [sys.executable, "-W", "error::RuntimeWarning", ROOT / "examples" / name]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def numbers(output, label):
    """The numbers after `label`, on each line that has it."""
    lines = re.findall(rf"{re.escape(label)}(.*)", output.replace("95% ", ""))
    assert lines, label
    found = [[float(x) for x in re.findall(r"\d+\.?\d*(?:e-\d+)?", line)] for line in lines]
    return found if len(found) > 1 else found[0]


def shrinkage_helps(output):
    worse, better = map(float, re.findall(r"(\d\.\d+)$", output, re.MULTILINE)[-2:])
    assert better < worse


def flax_prior(output):
    assert 0.935 < numbers(output, "Covered by the intervals:")[0] < 0.965
    ratings, shrinkage, network = (
        numbers(output, f"{name} alone:")[0] for name in ("Ratings", "Shrinkage", "Network")
    )
    both = numbers(output, "Network and shrinkage:")[0]
    assert both < 0.85 * min(shrinkage, network)
    assert max(shrinkage, network) < ratings
    variances = 4 / np.arange(1, 20)  # with the true centre and prior, the error would be:
    assert both < 1.1 * np.sqrt(np.mean(0.25 * variances / (0.25 + variances)))


FINDINGS = {
    "flax_prior.py": flax_prior,
    "quickstart.py": shrinkage_helps,
    "student_t_prior.py": shrinkage_helps,
}


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "examples").glob("*.py")))
def test_example(name, tmp_path):
    output = run(name, tmp_path)
    assert output
    if name in FINDINGS:
        FINDINGS[name](output)
