"""Several devices, and several processes. Each needs a JAX of its own, so scripts do the work."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from numpy.testing import assert_allclose

import jaxeb as eb

ROOT = Path(__file__).parents[2]


def run_together(script, *argument_lists):
    """Run a process for each list of arguments, and return what they print."""
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, f"tests/runtime/devices/{script}"]
    processes = [
        subprocess.Popen([*command, *arguments], cwd=ROOT, env=environment, **options)
        for arguments in argument_lists
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    for process, output in zip(processes, outputs, strict=True):
        assert process.returncode == 0, output
        assert "passed" in output
    return outputs


def test_four_devices():
    run_together("one_process.py", [])


def test_two_processes_agree_with_one_device():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    common = ["--processes", "2", "--coordinator", address, "--rank"]
    outputs = run_together("one_of_two.py", [*common, "0"], [*common, "1"])

    design, truth = eb.Normal(np.zeros(20), se=1.0), eb.NormalPrior(mean=0.0, variance=1.0)
    alone = eb.evaluate(eb.james_stein, design, truth, key=jax.random.key(0), replicates=200_000)
    for output in outputs:
        assert "holds 1,000 of 2,000 datasets" in output
        assert_allclose(
            float(re.search(r"^risk (.*)", output, re.M)[1]), alone.total_risk, rtol=1e-6
        )
