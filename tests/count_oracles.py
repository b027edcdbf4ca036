"""The hierarchical posteriors for counts and variances, by brute force with SciPy."""

import numpy as np
from scipy import special, stats


class DenseCounts:
    """A dense grid over the spread and the coefficients. It is zoomed onto the posterior's mass."""

    def __init__(self, model, first, second, x=None, dispersion=None, size=(70, 90, 40)):
        self.model, self.y, self.n = model, np.asarray(first, float), np.asarray(second, float)
        self.design = np.ones((len(self.y), 2))
        self.design[:, 1] = 0 if x is None else (x - x.mean()) / x.std()
        self.size = 1 if x is None else 2
        self.dispersion = dispersion
        level = {
            "poisson": (self.y + 0.1) / self.n,
            "binomial": (self.y + 0.5) / (self.n - self.y + 0.5),
        }
        level = np.log(np.mean(level.get(model, self.y)))
        self.level = level
        # Each axis is even in u, where the coordinate is centre + width·sinh(u).
        centres, widths = np.array([-1.0, level, 0.0]), np.array([2.0, 1.0, 0.5])
        ends = np.array([16.0, 40.0, 10.0])
        sizes = [1 if dispersion else size[0], size[1], 1 if x is None else size[2]]
        for _ in range(4):
            axes = []
            for centre, width, end, count in zip(centres, widths, ends, sizes, strict=True):
                u = (
                    np.linspace(-1, 1, count)
                    * np.arcsinh(min(end, 60 * width) / width)
                    * (count > 1)
                )
                axes.append((centre + width * np.sinh(u), np.log(np.cosh(u))))
            grid = [g.ravel() for g in np.meshgrid(*(a[0] for a in axes), indexing="ij")]
            volume = sum(g.ravel() for g in np.meshgrid(*(a[1] for a in axes), indexing="ij"))
            t, coefs = grid[0], np.column_stack(grid[1:])
            logs = np.nan_to_num(self.log_posterior(t, coefs) + volume, nan=-np.inf)
            weights = special.softmax(logs)
            centres = np.array([weights @ g for g in grid])
            sds = np.sqrt([weights @ (g - c) ** 2 for g, c in zip(grid, centres, strict=True)])
            widths = np.clip(sds, widths / 8, [2.0, 1.0, 1.0])
        self.summarise(logs, t, coefs)

    def summarise(self, logs, t, coefs):
        weights, model = special.softmax(logs), self.model
        keep = weights > 1e-12
        self.weights = weights[keep] / weights[keep].sum()
        self.posterior = self.shapes(t[keep], coefs[keep])[1]
        means, variances = self.posterior.stats()
        mean = self.weights @ means
        sd = np.sqrt(self.weights @ (variances + (means - mean) ** 2))
        self.mean, self.sd = (1 / mean, sd / mean**2) if model == "variance" else (mean, sd)

    def shapes(self, t, coefs):
        """The marginal log likelihoods, and the posteriors (of the precision, for variances)."""
        y, n, phi = self.y, self.n, self.dispersion or np.exp(t)[:, None]
        eta, intercept = coefs @ self.design.T, coefs[:, 0]
        if self.model == "variance":  # the coefficients' range grows with the spread
            eta = self.level + (eta - self.level) * (1 + phi)
        if self.model == "poisson":
            a, rate = 1 / phi, np.exp(-eta) / phi
            terms = (
                special.gammaln(a + y)
                - special.gammaln(a)
                - a * np.log1p(n / rate)
                - y * np.log(rate + n)
            )
            return terms, stats.gamma(a + y, scale=1 / (rate + n))
        if self.model == "binomial":
            if not self.dispersion:  # the grid is over 1/a + 1/b
                phi = phi * (special.expit(intercept) * special.expit(-intercept))[:, None]
            a, b = special.expit(eta) / phi, special.expit(-eta) / phi
            return special.betaln(a + y, b + n - y) - special.betaln(a, b), stats.beta(
                a + y, b + n - y
            )
        a, half = 0.5 / phi, n / 2
        log_rate = np.logaddexp(np.log(a) + eta, np.log(half * y))
        terms = special.gammaln(a + half) - special.gammaln(a) + a * (np.log(a) + eta - log_rate)
        return terms - half * log_rate, stats.gamma(
            a + half, scale=np.exp(-np.minimum(log_rate, 200))
        )

    def log_posterior(self, t, coefs):
        intercept, slopes = coefs[:, 0], coefs[:, 1:]
        with np.errstate(all="ignore"):
            likelihood = self.shapes(t, coefs)[0].sum(axis=1)
        if self.model == "variance":
            volume = self.size * np.logaddexp(0, t)
            return likelihood + np.log(-special.polygamma(2, 0.5 * np.exp(-t))) - t + volume
        spread = t - 2 * np.logaddexp(0, t)
        if self.model == "poisson":
            centre = intercept - 1.5 * np.logaddexp(0, intercept + np.log(self.n.mean()))
        else:
            centre = intercept / 2 - np.logaddexp(0, intercept)
        return likelihood + spread + centre - np.sum(slopes**2, axis=1) / (2 * 2.5**2)

    def cdf(self, x):
        if self.model == "variance":
            return self.weights @ self.posterior.sf(1 / x)
        return self.weights @ self.posterior.cdf(x)

    def brackets(self, q, x, tolerance):
        """Whether each x is within `tolerance` sds of the q quantile."""
        margin = tolerance * self.sd + 2e-7 * x
        return (self.cdf(x - margin) <= q) & (q <= self.cdf(x + margin))


def simulate(rng, model, k, x=None):
    """Data from sparse to plentiful, with little or much overdispersion."""
    dispersion = rng.choice([1e-8, 0.01, 0.1, 0.3, 1, 4])
    effect = 1 if x is None else np.exp(0.5 * x)
    spread = rng.gamma(1 / dispersion, dispersion, k)
    sizes = np.geomspace(1, rng.choice([1, 100]), k)
    if model == "poisson":
        exposure = sizes / sizes.mean()
        return rng.poisson(10 ** rng.uniform(-1.5, 2) * exposure * spread * effect), exposure
    if model == "binomial":
        trials = np.round(sizes * rng.choice([2, 10]))
        odds = 10 ** rng.uniform(-2.3, 1) * spread * effect
        return rng.binomial(trials.astype(int), odds / (1 + odds)), trials
    df = np.round(np.sqrt(sizes) * rng.choice([1, 4]))
    return effect / rng.gamma(1 / min(dispersion, 1), min(dispersion, 1), k) * rng.chisquare(
        df
    ) / df, df


class SampledRegression(DenseCounts):
    """Poisson counts with several covariates: a grid of spreads, and weighted draws at each."""

    def __init__(self, counts, exposure, x, draws=2**11):
        self.model, self.y, self.n = "poisson", np.asarray(counts, float), exposure
        self.dispersion = None
        centred = x - x.mean(axis=0)
        whitened = np.linalg.qr(centred)[0] * np.sqrt(len(x))
        self.design = np.column_stack([np.ones(len(x)), whitened])
        size = self.design.shape[1]
        uniform = stats.qmc.Sobol(size, seed=0).random(draws)
        z, coef, rows = stats.t.ppf(uniform, 6), np.zeros(size), []
        for t in np.arange(-12, 6, 0.4):
            for _ in range(30):  # Fisher scoring, only to place the draws
                mean = self.n * np.exp(self.design @ coef)
                weights = mean / (1 + mean * np.exp(t))
                precision = self.design.T * weights @ self.design + np.eye(size) / 2.5**2
                score = self.design.T @ ((self.y - mean) * weights / mean) - coef / 2.5**2
                coef = coef + np.clip(np.linalg.solve(precision, score), -0.5, 0.5)
            root = np.linalg.cholesky(np.linalg.inv(precision))
            coefs = coef + z @ root.T
            volume = np.log(np.diag(root)).sum() - stats.t.logpdf(z, 6).sum(axis=1)
            rows.append((np.full(draws, t), coefs, volume))
        t, coefs, volume = map(np.concatenate, zip(*rows, strict=True))
        self.summarise(volume + self.log_posterior(t, coefs), t, coefs)
