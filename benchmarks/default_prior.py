"""The default prior's error and coverage over many truths, beside the best named prior's.

    python benchmarks/run.py default_prior [PART [k ...]]

The parts are tuning, fresh, ties, counts, clusters and vectors, and k is 8, 20, 200 or 2000.

The prior's settings were chosen on the `tuning` truths. The manual reports the `fresh` ones.
"""

import sys

import numpy as np

import jaxeb as eb

DATASETS = {8: 1500, 20: 600, 200: 100, 2000: 16}
NAMED = {
    "normal": {"prior": eb.NormalPrior()},
    "normal, trend": {"prior": eb.NormalPrior(), "precision_trend": True},
    "scale mixture": {"prior": eb.ScaleMixturePrior()},
    "point normal": {"prior": eb.PointNormalPrior()},
    "nonparametric": {"prior": eb.NonparametricPrior()},
}


def some(rng, x, share):
    return np.where(rng.random(x.shape) < share, x, 0)


# Each gives θ from a generator, standard normal draws z, and the log standard errors x.
TRUTHS = {
    "tuning": {
        "N(0, 1)": lambda rng, z, x: z,
        "N(3, 0.09)": lambda rng, z, x: 3 + 0.3 * z,
        "N(0, 25)": lambda rng, z, x: 5 * z,
        "t3": lambda rng, z, x: rng.standard_t(3, z.shape),
        "90% zeros, N(0, 9)": lambda rng, z, x: some(rng, 3 * z, 0.1),
        "80% zeros, N(3, 1)": lambda rng, z, x: some(rng, 3 + z, 0.2),
        "50% zeros, N(1.5, 1)": lambda rng, z, x: some(rng, 1.5 + z, 0.5),
        "±2": lambda rng, z, x: 2 * np.sign(z),
        "exponential, mean 3": lambda rng, z, x: rng.exponential(3, z.shape),
        "centre follows se": lambda rng, z, x: 1.5 * x + 0.5 * z,
        "scale follows se": lambda rng, z, x: np.exp(1.5 * x) * z,
    },
    "fresh": {
        "N(−1, 0.36)": lambda rng, z, x: 0.6 * z - 1,
        "uniform on ±3": lambda rng, z, x: rng.uniform(-3, 3, z.shape),
        "Laplace": lambda rng, z, x: rng.laplace(0.5, 1, z.shape),
        "t2": lambda rng, z, x: 0.5 * rng.standard_t(2, z.shape),
        "97% zeros, ±4": lambda rng, z, x: some(rng, 4 * np.sign(z), 0.03),
        "70% zeros, t4": lambda rng, z, x: some(rng, 2 * rng.standard_t(4, z.shape), 0.3),
        "lognormal": lambda rng, z, x: np.exp(0.8 * z),
        "three lumps": lambda rng, z, x: rng.choice([-3, 1, 5], z.shape) + 0.4 * z,
        "skewed, centre falls with se": lambda rng, z, x: rng.gamma(2, 0.6, z.shape) - x,
        "sparse, scale follows se": lambda rng, z, x: some(rng, 3 * np.exp(x) * z, 0.2),
        "both follow se": lambda rng, z, x: x + 0.8 * np.exp(-x) * z,
    },
}


def simulate(truth, k):
    rng, shape = np.random.default_rng(k), (DATASETS[k], k)
    x = rng.uniform(-0.8, 0.8, shape)
    theta = truth(rng, rng.normal(size=shape), x)
    return theta, eb.Normal(rng.normal(theta, np.exp(x)), se=np.exp(x))


def covered(fit, theta):
    lower, upper = map(np.asarray, fit.interval())
    return (lower <= theta) & (theta <= upper)


def squared_error(fit, theta):
    return float(np.mean((fit.mean - theta) ** 2))


def best_named(theta, data):
    return min(squared_error(eb.fit(data, **model), theta) for model in NAMED.values())


def by_quarter(hits, precision):
    ordered = np.take_along_axis(hits, np.argsort(precision, axis=-1), -1)
    return min(part.mean() for part in np.array_split(ordered, 4, axis=-1))


def study(truths, k, best_named=best_named):
    print(f"\n| {k} units | Error ratio | Coverage | Worst quarter | Top 5% | Wrong signs |")
    print("|---|---|---|---|---|---|")
    for name, truth in truths.items():
        theta, data = simulate(truth, k)
        fit = eb.fit(data)
        hits, calls = covered(fit, theta), np.asarray(eb.discoveries(fit))
        top = np.take_along_axis(hits, np.argsort(-fit.mean, axis=-1)[:, : -(-k // 20)], -1)
        wrong = np.sum((calls != 0) & (calls != np.sign(theta)), -1)
        row = (
            squared_error(fit, theta) / best_named(theta, data),
            hits.mean(),
            by_quarter(hits, data.se),
            top.mean(),
            np.mean(wrong / np.maximum(np.sum(calls != 0, -1), 1)),
        )
        print(f"| {name} | {' | '.join(f'{x:.3f}' for x in row)} |", flush=True)


def proportions(rng, n, rate, flipped=False):
    theta = rate * np.exp(rng.normal(0, 0.25, n.shape))
    p = (rng.binomial(n, theta) + 0.5) / (n + 1)
    theta, p = (1 - theta, 1 - p) if flipped else (theta, p)
    return theta, eb.Normal(p, se=np.sqrt(p * (1 - p) / n))


def log_odds_ratios(rng, n, rate, effect, control):
    theta = rng.normal(effect, 0.3, n.shape)
    odds = rate / (1 - rate) * np.exp(theta)
    a, c = rng.binomial(n, odds / (1 + odds)), rng.binomial(control * n, rate)
    cells = np.stack([a, n - a, c, control * n - c]) + 0.5
    y = np.log(cells[0] * cells[3] / (cells[1] * cells[2]))
    return theta, eb.Normal(y, se=np.sqrt(np.sum(1 / cells, axis=0)))


TIES = {
    "proportions near 0.1": lambda rng, n: proportions(rng, n, 0.1),
    "proportions near 0.02": lambda rng, n: proportions(rng, n, 0.02),
    "proportions near 0.9": lambda rng, n: proportions(rng, n, 0.1, flipped=True),
    "log odds ratios near 0": lambda rng, n: log_odds_ratios(rng, n, 0.05, 0, 1),
    "log odds ratios near −1": lambda rng, n: log_odds_ratios(rng, n, 0.1, -1, 1),
    "the same, large control arms": lambda rng, n: log_odds_ratios(rng, n, 0.1, -1, 10),
}


def ties(k):
    spreads = (0, 0.3, 0.6, 1)
    print(f"\n| Coverage lost, {k} units, by sd of log n | {' | '.join(map(str, spreads))} |")
    print("|---" * 5 + "|")
    for name, design in TIES.items():
        losses = []
        for spread in spreads:
            rng = np.random.default_rng(0)
            n = np.ceil(150 * np.exp(rng.normal(0, spread, (DATASETS[k], k)))).astype(int)
            theta, data = design(rng, n)
            fits = (eb.fit(data, precision_trend=trend) for trend in (False, None))
            losses.append(-np.diff([covered(fit, theta).mean() for fit in fits])[0])
        print(f"| {name} | {' | '.join(f'{x:.3f}' for x in losses)} |", flush=True)


RATES = {
    "gamma": lambda rng, z, x: rng.gamma(4, 1 / 4, z.shape),
    "nearly equal": lambda rng, z, x: np.exp(0.05 * z),
    "wide lognormal": lambda rng, z, x: np.exp(1.2 * z),
    "5% hot spots": lambda rng, z, x: 1 + some(rng, 4 + 0 * z, 0.05),
    "falls with exposure": lambda rng, z, x: np.exp(0.3 * z - 0.4 * x),
}


def counts(k):
    print(f"\n| Poisson, {k} units | Mean count | Error ratio | Coverage | Worst quarter |")
    print("|---" * 5 + "|")
    for name, truth in RATES.items():
        for typical in (0.5, 10):
            rng, shape = np.random.default_rng(k), (DATASETS[k] // 2, k)
            x = rng.normal(size=shape)
            theta, exposure = truth(rng, rng.normal(size=shape), x), typical * np.exp(x)
            data = eb.Poisson(rng.poisson(theta * exposure), exposure=exposure)
            fit, others = eb.fit(data), (eb.GammaPrior(), eb.NonparametricPrior())
            best = min(squared_error(eb.fit(data, prior), theta) for prior in others)
            hits = covered(fit, theta)
            row = squared_error(fit, theta) / best, hits.mean(), by_quarter(hits, x)
            print(f"| {name} | {typical} | {' | '.join(f'{x:.3f}' for x in row)} |", flush=True)


def clusters(k):
    """The coverage of k units in five unequal clusters, and of their pooled mean."""
    print(f"\n| {k} units in 5 clusters | sd 0.2 | sd 1 | sd 3 |\n" + "|---" * 4 + "|")
    labels, shape = (
        np.searchsorted([0.1, 0.2, 0.4, 0.6], (np.arange(k) + 0.5) / k),
        (min(DATASETS[k] * 4, 800), k),
    )
    for kind in "Normal", "Poisson":
        for name, prior in ("NormalPrior", eb.NormalPrior()), ("the default", None):
            cells = []
            for sd in 0.2, 1, 3:
                rng, unit = np.random.default_rng(0), 1 if kind == "Normal" else 0.3
                z = unit * (rng.normal(0, sd, (shape[0], 5))[:, labels] + rng.normal(0, 0.7, shape))
                theta, data = z, eb.Normal(rng.normal(z), se=1.0)
                if kind == "Poisson":
                    theta, data = np.exp(z), eb.Poisson(rng.poisson(10 * np.exp(z)), exposure=10)
                fit = eb.fit(data, prior, clusters=labels)
                (_, lower, upper), mean = (
                    fit.hyperparameters()["mean"],
                    kind == "Poisson" and prior is None,
                )
                pooled = np.mean((lower < mean) & (mean < upper))
                cells.append(f"{covered(fit, theta).mean():.2f}, {pooled:.2f}")
            print(f"| {kind}, {name} | {' | '.join(cells)} |", flush=True)


def vectors(k):
    print(f"\n| {k} vectors of 3 | Wrong signs | Calls | One coordinate at a time | Coverage |")
    print("|---" * 5 + "|")
    rng, shape = np.random.default_rng(0), (DATASETS[k], k, 3)
    for name, pattern in {
        "shared": 1,
        "in one coordinate": [1, 0, 0],
        "opposite": [1, -1, 0],
        "independent": rng.normal(size=shape),
    }.items():
        theta = some(rng, rng.normal(0, 3, (*shape[:2], 1)), 0.1) * np.array(pattern) + np.zeros(
            shape
        )
        y = rng.normal(theta)
        fit = eb.fit(eb.MultivariateNormal(y, se=1.0))
        calls, alone = (
            np.asarray(eb.discoveries(fit)),
            eb.discoveries(eb.fit(eb.Normal(y.mT, se=1.0))),
        )
        wrong = np.sum((calls != 0) & (calls != np.sign(theta)), 1) / np.maximum(
            np.sum(calls != 0, 1), 1
        )
        found = " | ".join(f"{np.count_nonzero(x) / shape[0]:.0f}" for x in (calls, alone))
        worst, coverage = wrong.mean(axis=0).max(), covered(fit, theta).mean()
        print(f"| {name} | {worst:.3f} | {found} | {coverage:.3f} |", flush=True)


if __name__ == "__main__":
    others = {x.__name__: x for x in (ties, counts, clusters, vectors)}
    for part in sys.argv[1:2] or ["fresh", *others]:
        for k in map(int, sys.argv[2:] or [20, 200]):
            study(TRUTHS[part], k) if part in TRUTHS else others[part](k)
