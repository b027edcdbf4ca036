"""The shrinkage rules against the same formulas in NumPy and SciPy."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
from baselines import baranchik_r, hudson_berger, james_stein, morris_minimax
from harness import header, measure, row
from scipy.special import gammainc

import jaxeb as eb

DATASETS, K = 1_000_000, 30
BLOCK = 2048  # NumPy is fastest on blocks that stay in cache


def integral(rng, n=1_000_000):
    header("Baranchik's r at a million points, float32")
    for job, p, ratio in [
        ("p = 10, s/p from 0.1 to 10", np.float32(10), 10 ** rng.uniform(-1, 1, n)),
        ("p = 1,000, s/p from 0.8 to 1.5", np.float32(1000), rng.uniform(0.8, 1.5, n)),
        (
            "p from 3 to 100,000, s/p from 0.01 to 100",
            np.round(10 ** rng.uniform(0.5, 5, n)).astype(np.float32),
            10 ** rng.uniform(-2, 2, n),
        ),
    ]:
        s = (p * ratio).astype(np.float32)
        ours = measure(partial(eb.baranchik_r, *jax.device_put((s, p))), 0.5)
        peer = measure(partial(baranchik_r, s, p, 2), 0.5)
        exact = baranchik_r(s.astype(float), p.astype(float), 2)
        usable = gammainc(p / 2.0, s.astype(float) / 2) > 1e-290  # not yet underflowing
        np.testing.assert_allclose(np.asarray(ours.result)[usable], exact[usable], rtol=1e-5)
        assert np.isfinite(ours.result).all()
        row(
            f"{job} (SciPy not finite at {np.mean(~np.isfinite(peer.result)):.0%})",
            ours,
            peer.steady,
        )


def in_blocks(formula, y, se):
    result = np.empty_like(y)
    for start in range(0, len(y), BLOCK):
        rows = slice(start, start + BLOCK)
        result[rows] = formula(y[rows], se[rows])
    return result


def memory_floor(y, se, result):
    """Read both inputs and write into a given array on two cores, with the least arithmetic."""
    halves = slice(len(y) // 2), slice(len(y) // 2, None)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rows: np.add(y[rows], se[rows], out=result[rows]), halves))
    return result


def closed_forms(rng):
    header(f"The closed-form rules on {DATASETS:,} datasets of {K}, float32")
    se = rng.random((DATASETS, K), np.float32) + 0.5
    y = 1.5 * rng.standard_normal((DATASETS, K), np.float32)
    data, floor = eb.Normal(y, se=se), measure(partial(memory_floor, y, se, y.copy()), 0.5).steady
    for formula in (james_stein, hudson_berger, morris_minimax):
        ours = measure(partial(getattr(eb, formula.__name__), data), 0.7)
        whole = measure(partial(formula, y, se), 0.3)
        np.testing.assert_allclose(np.asarray(ours.result)[::97], whole.result[::97], atol=1e-5)
        job = f"`{formula.__name__}` ({floor / ours.steady:.0%} of bandwidth)"
        row(job, ours, whole.steady)
        row(
            "against NumPy in blocks", ours, measure(partial(in_blocks, formula, y, se), 0.3).steady
        )
    print(f"\nMoving the arrays alone: {floor * 1e3:.0f} ms, {3 * y.nbytes / floor / 1e9:.1f} GB/s")


if __name__ == "__main__":
    integral(np.random.default_rng(0))
    closed_forms(np.random.default_rng(1))
