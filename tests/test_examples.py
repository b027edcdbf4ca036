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


def area_rates(output):
    for label, truth in [("\ndeprivation", 1.3), ("type_rural", 0.6), ("type_town", 0.8)]:
        _, lower, upper = numbers(output, label)
        assert truth / 1.5 < lower < truth < upper < truth * 1.5
    assert 0.92 <= numbers(output, "with a count:")[0] <= 0.98
    assert numbers(output, "without:")[0] >= 0.8  # of about 30 areas
    assert numbers(output, "error, estimate:")[0] < numbers(output, "error, raw:")[0] / 2


def meta_analysis(output):
    assert re.findall(r"The (\d+) trials", output) == ["3", "13"]
    assert numbers(output, "Heterogeneity:")[1] == [152.2, 2e-26, 92]  # metafor's
    pooled, new = numbers(output, "Pooled risk ratio:"), numbers(output, "in a new trial:")
    assert pooled[1][0] == 0.49  # metafor's, too
    for (_, low, high), (_, new_low, new_high) in zip(pooled, new, strict=True):
        assert new_low < low < high < 1 < new_high  # it works on average, but not everywhere


def moderated_t(output):
    assert 9.5 < numbers(output, "Degrees of freedom:")[0] < 10.5  # 4, and the true prior's 6
    found, false = numbers(output, "Moderated t:")
    assert found > 1.8 * numbers(output, "Ordinary t:")[0]
    assert 0.025 < false / found < 0.06


def flax_prior(output):
    assert 0.47 < numbers(output, "(truly 0.5):")[0] < 0.57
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
    "area_rates.py": area_rates,
    "flax_prior.py": flax_prior,
    "meta_analysis.py": meta_analysis,
    "moderated_t.py": moderated_t,
    "quickstart.py": shrinkage_helps,
    "student_t_prior.py": shrinkage_helps,
}


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "examples").glob("*.py")))
def test_example(name, tmp_path):
    output = run(name, tmp_path)
    assert output
    if name in FINDINGS:
        FINDINGS[name](output)
