"""`evaluate` against simulations written in NumPy, at the same Monte Carlo error."""

from functools import partial

import jax
import numpy as np
from harness import header, measure, row
from pymare.estimators import VarianceBasedLikelihoodEstimator

import jaxeb as eb

K, KEY = 30, jax.random.key(0)
VARIANCES = np.geomspace(0.1, 10, 16)
BLOCK = 2048  # stays in cache


def stein_losses(theta, y):
    shrinkage = np.minimum((K - 2) / np.einsum("ij,ij->i", y, y), 1)
    y *= (1 - shrinkage)[:, None]
    y -= theta
    return np.einsum("ij,ij->i", y, y)


def numpy_stein(blocks, share_noise):
    """Each variance's mean loss and its error, from its own number of blocks."""
    rng, losses = np.random.default_rng(0), [[] for _ in VARIANCES]
    draw = lambda: rng.standard_normal((2, BLOCK, K), dtype=np.float32)
    for block in range(max(blocks)):
        shared = draw() if share_noise else None
        for j in np.flatnonzero(block < blocks):
            standard, noise = shared if share_noise else draw()
            theta = np.float32(VARIANCES[j] ** 0.5) * standard
            losses[j].append(stein_losses(theta, theta + noise))
    losses = [np.concatenate(x) for x in losses]
    return np.array([(x.mean(dtype=float), x.std(dtype=float) / len(x) ** 0.5) for x in losses]).T


def james_stein(replicates=2**17):
    design, truth = eb.Normal(np.zeros(K), se=1.0), eb.NormalPrior(mean=0.0, variance=VARIANCES)
    ours = measure(
        lambda: eb.evaluate(eb.james_stein, design, truth, key=KEY, replicates=replicates)
    )
    risk, error = np.array([ours.result.total_risk, ours.result.total_risk_se])

    # NumPy gives each variance only the replicates that bring it down to our *largest* error.
    pilot = numpy_stein(np.full(len(VARIANCES), 16), True)[1]
    matched = np.ceil(16 * (pilot / error.max()) ** 2).astype(int)
    equal = np.full(len(VARIANCES), replicates // BLOCK)
    for name, blocks in [("same largest error", matched), ("same replicates", equal)]:
        for share_noise in (False, True):
            peer = measure(partial(numpy_stein, blocks, share_noise), seconds=0)
            assert np.all(np.abs(peer.result[0] - risk) < 4.5 * np.hypot(peer.result[1], error))
            noise = "noise shared along the sweep" if share_noise else "fresh noise"
            row(f"James-Stein, {name}; NumPy with {noise}", ours, peer.steady)


def numpy_reml(v, replicates):
    """Mean coverage and its error, for the interval of metafor's `blup`."""
    rng, v = np.random.default_rng(0), v[:, None]
    theta = rng.standard_normal((K, replicates))
    y = theta + np.sqrt(v) * rng.standard_normal((K, replicates))
    estimator = VarianceBasedLikelihoodEstimator(method="REML")
    fitted = estimator.fit(y=y, v=np.broadcast_to(v, y.shape), X=np.ones((K, 1))).params_
    weights = 1 / (v + fitted["tau2"])
    shrinkage = v * weights
    estimate = y - shrinkage * (y - fitted["fe_params"])
    variance = v * (1 - shrinkage) + shrinkage**2 / weights.sum(axis=0)
    covered = np.mean((estimate - theta) ** 2 <= 1.959964**2 * variance, axis=0)
    return covered.mean(), covered.std() / replicates**0.5


def reml(replicates=2**16):
    v = np.geomspace(0.25, 4, K)
    design, truth = eb.Normal(np.zeros(K), se=v**0.5), eb.NormalPrior(mean=0.0, variance=1.0)
    rule = lambda data: eb.fit(data, eb.NormalPrior(), method="reml")
    ours = measure(lambda: eb.evaluate(rule, design, truth, key=KEY, replicates=replicates))
    peer = measure(lambda: numpy_reml(v, replicates), seconds=0)
    coverage, error = ours.result.mean_coverage, ours.result.mean_coverage_se
    assert abs(peer.result[0] - coverage) < 4.5 * np.hypot(peer.result[1], error)
    row("REML coverage, same replicates; NumPy with PyMARE", ours, peer.steady)


if __name__ == "__main__":
    header(f"Simulations with {K} units")
    james_stein()
    reml()
