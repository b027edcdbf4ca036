"""Coverage of the mixture priors' default 95% intervals. It takes several minutes.

python benchmarks/mixture_coverage.py [normal | counts | winners] [name of a prior ...]
"""

import sys

import numpy as np

import jaxeb as eb

PRIORS = {
    "ScaleMixturePrior": eb.ScaleMixturePrior(),
    "ScaleMixturePrior(mean=0)": eb.ScaleMixturePrior(mean=0.0),
    "NonparametricPrior": eb.NonparametricPrior(),
    "PointNormalPrior": eb.PointNormalPrior(),
    "LogSplinePrior": eb.LogSplinePrior(),
}
# Each k is masked out of a wider array, so that few shapes are compiled. Then come the datasets.
SIZES = {
    4: (10, 1000),
    6: (10, 1000),
    10: (10, 1000),
    30: (100, 200),
    100: (100, 200),
    1000: (1000, 48),
}
COUNT_SIZES = {4: (10, 400), 10: (10, 400), 100: (100, 40), 1000: (1000, 6)}
rng = np.random.default_rng(0)


def sparse(shape):
    return np.where(rng.random(shape) < 0.9, 0, rng.normal(0, 3, shape))


EFFECTS = {
    "N(0, 0.01)": lambda shape: rng.normal(0, 0.1, shape),
    "N(0, 0.1)": lambda shape: rng.normal(0, 0.1**0.5, shape),
    "N(0, 1)": lambda shape: rng.normal(0, 1, shape),
    "N(0, 4)": lambda shape: rng.normal(0, 2, shape),
    "N(0, 100)": lambda shape: rng.normal(0, 10, shape),
    "t3": lambda shape: rng.standard_t(3, shape),
    "sparse": sparse,
    "±1": lambda shape: rng.choice([-1.0, 1.0], shape),
    "±2": lambda shape: rng.choice([-2.0, 2.0], shape),
    "0 or 3": lambda shape: rng.choice([0.0, 3.0], shape, p=[0.8, 0.2]),
}
RATIOS = {
    "gamma(20)": lambda shape: rng.gamma(20, 1 / 20, shape),
    "gamma(2)": lambda shape: rng.gamma(2, 1 / 2, shape),
    "lognormal": lambda shape: rng.lognormal(-0.5, 1, shape),
    "two-point": lambda shape: rng.choice([0.4, 1.6], shape),
}


def normal(theta, spread, where):
    se = spread ** rng.uniform(-0.5, 0.5, theta.shape)
    return theta, eb.Normal(rng.normal(theta, se), se=se, where=where)


def poisson(theta, mean, where):
    exposure = mean * 4 ** rng.uniform(-0.5, 0.5, theta.shape)
    return theta, eb.Poisson(rng.poisson(theta * exposure), exposure=exposure, where=where)


def binomial(odds, trials, where):
    theta = odds / (odds + 4)
    return theta, eb.Binomial(rng.binomial(trials, theta), trials=trials, where=where)


def variance(theta, df, where):
    return theta, eb.SampleVariance(theta * rng.chisquare(df, theta.shape) / df, df=df, where=where)


def covers(theta, data, prior):
    lower, upper = eb.fit(data, prior).interval()
    return np.asarray((lower <= theta) & (theta <= upper))


def floors(name, observe, truths, settings, sizes=SIZES):
    """One row: for each k, the lowest average coverage, and the truth that gave it."""
    cells = []
    for k, (width, datasets) in sizes.items():
        where, found = np.arange(width) < k, []
        for truth, draw in truths.items():
            for setting in settings:
                theta, data = observe(draw((datasets, width)), setting, where)
                found.append((covers(theta, data, PRIORS[name])[:, :k].mean(), truth))
        cells.append("{:.3f} ({})".format(*min(found)))
    print(f"| {name}, {observe.__name__} | {' | '.join(cells)} |", flush=True)


def winners(name, prior):
    cells = []
    for datasets, k in ((40, 1000), (20, 10_000), (8, 100_000)):
        theta, data = normal(sparse((datasets, k)), 3.0, None)
        top = np.argsort(-np.asarray(data.y / data.se))[:, :100]
        cells.append(f"{np.take_along_axis(covers(theta, data, prior), top, 1).mean():.3f}")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parts, names = sys.argv[1:2] or ["normal", "counts", "winners"], sys.argv[2:] or list(PRIORS)
    print(f"Columns: k = {list(SIZES)} for normal data, and {list(COUNT_SIZES)} for the others.")
    for name in names:
        if "normal" in parts:
            floors(name, normal, EFFECTS, (1.0, 4.0))
        if "counts" in parts and PRIORS[name].on_grid:
            floors(name, poisson, RATIOS, (0.3, 3, 300), COUNT_SIZES)
            floors(name, binomial, RATIOS, (5, 100), COUNT_SIZES)
            floors(name, variance, RATIOS, (3, 30), COUNT_SIZES)
    if "winners" in parts:
        print("\nThe 100 largest y/se\n| k | 1,000 | 10,000 | 100,000 |")
        for name in names:
            winners(name, PRIORS[name])
        winners("NormalPrior", eb.NormalPrior())
