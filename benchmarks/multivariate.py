"""The multivariate normal model: the coverage of its 95% intervals, or with `speed`, its speed.

python benchmarks/multivariate.py [K,D[,METHOD] ...]
"""

import itertools
import sys
from functools import partial

import numpy as np
from harness import header, measure, row
from scipy.optimize import minimize

import jaxeb as eb

SIZES = ["10,2", "10,5", "30,2", "100,2", "10,2,reml", "100,2,reml"]
VARIANCES = (0, 0.1, 0.3, 1, 3, 100)  # between units, over the median unit's noise
LEVELS = 5


def noise_roots(rng, k, d, equal):
    """Identity matrices, or five sizes from 0.1 to 10 with a random shape for each unit."""
    if equal:
        return np.broadcast_to(np.eye(d), (k, d, d))
    sds = np.repeat(np.geomspace(0.1, 10, LEVELS) ** 0.5, k // LEVELS)
    return sds[:, None, None] * rng.normal(size=(k, d, 3 * d)) / np.sqrt(3 * d)


def simulate(rng, replicates, loading, roots):
    k, _, width = roots.shape
    theta = rng.normal(size=(replicates, k, loading.shape[1])) @ loading.T
    y = theta + np.einsum("iab,nib->nia", roots, rng.normal(size=(replicates, k, width)))
    return theta, y, roots @ roots.mT


def coverage(k, d, method="adm"):
    """The worst cell, for any one coordinate of the units of any one size."""
    rng, replicates, cells, widths = np.random.default_rng(0), max(40_000 // k, 200), [], {}
    for variance, rank_one, equal in itertools.product(VARIANCES, (False, True), (True, False)):
        if rank_one and not variance:
            continue
        loading = variance**0.5 * (np.ones((d, 1)) if rank_one else np.eye(d))
        theta, y, cov = simulate(rng, replicates, loading, noise_roots(rng, k, d, equal))
        fit = eb.fit(eb.MultivariateNormal(y, cov=cov), eb.MultivariateNormalPrior(), method=method)
        assert np.all(fit.status <= eb.Status.BOUNDARY)
        lower, upper = fit.interval()
        hits = np.reshape((lower <= theta) & (theta <= upper), (replicates, LEVELS, -1, d))
        hits = np.asarray(hits).mean(axis=2).reshape(replicates, -1)
        worst = hits[:, hits.mean(axis=0).argmin()]
        cells.append((worst.mean(), worst.std() / replicates**0.5, hits.mean()))
        if not rank_one and not equal:
            widths[variance] = np.mean(fit.sd / np.sqrt(np.einsum("iaa->ia", cov)))
    (floor, error, _), average = min(cells), min(cell[2] for cell in cells)
    figures = f"{average:.3f} | {floor:.3f} ({error:.3f}) | {widths[0]:.2f}, {widths[1]:.2f}"
    print(f'| `"{method}"` | {k:,} | {d} | {figures} |', flush=True)


def scipy_ml(y, cov):
    """L-BFGS on a Cholesky factor, with the exact gradient. Returns the posterior means."""
    d = y.shape[-1]
    lower = np.tril_indices(d)

    def solve(x):
        root = np.zeros((d, d))
        root[lower] = x
        weights = np.linalg.inv(cov + root @ root.T)
        mean = np.linalg.solve(weights.sum(axis=0), np.einsum("iab,ib->a", weights, y))
        return root, weights, y - mean, np.einsum("iab,ib->ia", weights, y - mean)

    def loss(x):
        root, weights, residuals, pulls = solve(x)
        value = np.sum(pulls * residuals) - np.linalg.slogdet(weights)[1].sum()
        return value / len(y), (2 * (weights.sum(axis=0) - pulls.T @ pulls) @ root)[lower] / len(y)

    best = minimize(loss, np.linalg.cholesky(np.cov(y.T))[lower], jac=True, method="L-BFGS-B")
    return y - np.einsum("iab,ib->ia", cov, solve(best.x)[3])


def speed():
    header("Maximum likelihood, against SciPy in float64")
    rng = np.random.default_rng(0)
    for datasets, k, d in [(2000, 30, 2), (1, 20_000, 3), (1, 500, 32)]:
        _, y, cov = simulate(rng, datasets, np.eye(d), noise_roots(rng, k, d, equal=False))
        data = eb.MultivariateNormal(y, cov=cov)
        ours = measure(partial(eb.fit, data, eb.MultivariateNormalPrior(), method="ml"), 0.3)
        some = y[:100]
        peer = measure(lambda some=some, cov=cov: [scipy_ml(one, cov) for one in some], 0.3)
        assert np.quantile(np.abs(ours.result.mean[:100] - np.array(peer.result)), 0.97) < 5e-3
        row(f"{datasets:,} × {k:,} units, d = {d}", ours, peer.steady * datasets / len(some))


if __name__ == "__main__":
    if sys.argv[1:] == ["speed"]:
        speed()
    else:
        print("| Method | k | d | Worst cell | Worst size and coordinate | Width / raw |")
        print("|---" * 6 + "|")
        for k, d, *method in (size.split(",") for size in sys.argv[1:] or SIZES):
            coverage(int(k), int(d), *method)
