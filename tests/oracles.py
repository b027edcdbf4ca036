"""Slow, plain NumPy answers for the normal model, which share no code with the library."""

import copy
import json
from pathlib import Path

import numpy as np
from scipy import optimize, special


def reference(name):
    """Answers that other tools gave."""
    return json.loads((Path(__file__).parent / "reference" / f"{name}.json").read_text())


def design_matrix(k, covariates=None, intercept=True):
    columns = [np.ones((k, int(intercept)))]
    if covariates is not None:
        columns.append(np.reshape(covariates, (k, -1)))
    return np.hstack(columns)


def at_variances(y, se, x, variances):
    """Per variance: the ML and REML log likelihoods, the coefficients and their covariance, and
    each unit's posterior mean and variance."""
    a = np.asarray(variances, float)[:, None]
    v = np.asarray(se, float) ** 2
    w = 1 / (v + a)
    order = np.argsort(v)  # Householder QR is stable for stiff weights if the heaviest come first
    q, r = np.linalg.qr((np.sqrt(w)[:, :, None] * x)[:, order])
    root = np.linalg.inv(r)
    coef = np.einsum("nij,nkj,nk->ni", root, q, (np.sqrt(w) * y)[:, order])
    residuals = y - coef @ x.T
    ml = 0.5 * np.sum(np.log(w / (2 * np.pi)) - w * residuals**2, axis=1)
    reml = ml - np.sum(np.log(np.abs(np.diagonal(r, axis1=1, axis2=2))), axis=1)
    shrinkage = v * w
    return {
        "ml": ml,
        "reml": reml,
        "coef": coef,
        "coef_cov": root @ root.transpose(0, 2, 1),
        "shrinkage": shrinkage,
        "residuals": residuals,
        "mean": y - shrinkage * residuals,
        "variance": a * shrinkage + shrinkage**2 * np.sum((x @ root) ** 2, axis=2),
    }


def global_maximum(y, se, x, method):
    """The variance that maximises the likelihood, from a fine grid polished by Brent's method."""
    top = np.log(100 * (np.sum(y**2) + np.max(se) ** 2))
    grid = np.append(0, np.exp(np.arange(np.log(np.min(se) ** 2) - 12, top, 0.02)))
    values = at_variances(y, se, x, grid)[method]
    best = np.argmax(values)
    if values[best] < values[0] + 1e-11:
        return 0.0
    objective = lambda a: -at_variances(y, se, x, [a])[method][0]
    bounds = grid[best - 1], grid[best + 1]
    options = {"xatol": 1e-10 * grid[best]}
    return optimize.minimize_scalar(objective, bounds=bounds, method="bounded", options=options).x


class DenseBayes:
    """The hierarchical posterior, summed over a dense grid of log variances."""

    def __init__(self, y, se, x, log_hyperprior=lambda a: 0.0, log_variances=None):
        if log_variances is None:
            top = np.log(np.sum(y**2) + np.max(se) ** 2) + 50
            log_variances = np.arange(np.log(np.min(se) ** 2) - 45, top, min(0.1, len(y) ** -0.5))
        self.variances = np.exp(log_variances)
        self.at = at_variances(y, se, x, self.variances)
        log_weights = self.at["reml"] + log_variances + log_hyperprior(self.variances)
        self.weights = special.softmax(log_weights)
        self.mean, self.sd = self.moments(self.at["mean"], self.at["variance"])

    def moments(self, means, variances):
        mean = self.weights @ means
        return mean, np.sqrt(self.weights @ (variances + (means - mean) ** 2))

    def cdf(self, x, side=1):
        z = (x - self.at["mean"]) / np.sqrt(self.at["variance"])
        return self.weights @ special.ndtr(side * z)

    def quantile(self, q, means=None, variances=None):
        keep = self.weights > 1e-9 * min(q, 1 - q)
        means = (self.at["mean"] if means is None else means)[keep]
        sds = np.sqrt(self.at["variance"] if variances is None else variances)[keep]
        ends = means + special.ndtri(q) * sds
        lower, upper = ends.min(axis=0), ends.max(axis=0)
        for _ in range(64):
            middle = (lower + upper) / 2
            below = self.weights[keep] @ special.ndtr((middle - means) / sds) < q
            lower, upper = np.where(below, middle, lower), np.where(below, upper, middle)
        return middle

    def with_reference_prior(self, se):
        """The same grid, reweighted from the flat prior to √Σ(se² + A)⁻²."""
        other = copy.copy(self)
        other.weights = self.weights * np.linalg.norm(1 / (se**2 + self.variances[:, None]), axis=1)
        other.weights /= other.weights.sum()
        return other

    def variance_quantile(self, q):
        midpoints = np.cumsum(self.weights) - self.weights / 2
        return np.exp(np.interp(q, midpoints, np.log(self.variances)))


def awkward_dataset(rng, k, covariates=0):
    """Variances spread up to 1e8 in several patterns, and effects that may defy the model."""
    span = rng.choice([0, 1, 2, 4, 8]) * np.log(10)
    position = [
        rng.uniform(size=k),
        np.arange(k) >= rng.integers(1, k),
        np.arange(k) >= rng.integers(1, 4),
        np.arange(k) < rng.integers(1, 3),
    ][rng.integers(4)]
    v = np.exp(span * position + 0.3 * rng.normal(size=k))
    between = rng.choice([0, 1, 1, 1]) * np.exp(rng.uniform(-3, span + 3))
    inflation = np.where(position > 0.5, rng.choice([1, 1, 2, 4]), 1)  # makes second peaks
    y = rng.normal(size=k) * np.sqrt(v + between) * inflation
    x = rng.normal(size=(k, covariates))
    y += x @ rng.normal(size=covariates) + 3 * rng.normal()
    unit = 10 ** rng.uniform(-3, 3)
    single = lambda a: a.astype(np.float32).astype(float)
    return single(y * unit), single(np.sqrt(v) * unit), single(x)


def error_in_sds(actual, expected, sd):
    """The largest error in posterior sds, beyond the rounding of the output."""
    actual = np.asarray(actual)
    rounding = 2 * np.finfo(actual.dtype).eps * np.abs(expected)
    return np.max((np.abs(actual - expected) - rounding) / sd)
