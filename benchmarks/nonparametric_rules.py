"""Mean squared errors of Tweedie's and Robbins's rules, beside their classical forms."""

import numpy as np
from baselines import lindsey
from mixture_coverage import EFFECTS

import jaxeb as eb

rng = np.random.default_rng(1)  # the truths have their own generator


def normal_base(x):
    return -(x**2) / 2


def line(label, theta, *estimates):
    risks = (f"{np.mean((np.asarray(x) - theta) ** 2):.3f}" for x in estimates)
    print(f"| {label} | {' | '.join(risks)} |", flush=True)


if __name__ == "__main__":
    print("| Effects, k | tweedie | tweedie_natural | Lindsey, binned |")
    for k in (100, 1000):
        for truth in ("N(0, 1)", "t3", "sparse", "±2"):
            theta = EFFECTS[truth]((60_000 // k, k))
            y = rng.normal(theta)
            natural = eb.tweedie_natural(y, log_base=normal_base).mean
            binned = np.apply_along_axis(lindsey, -1, y)
            line(f"{truth}, {k:,}", theta, eb.tweedie(eb.Normal(y, se=1.0)), natural, binned)

    print("\n| Rates, k = 100 | robbins | monotone=False | raw | Bayes |")
    for scale in (0.1, 1, 10):
        theta = rng.gamma(2, scale, (400, 100))
        data = eb.Poisson(counts := rng.poisson(theta))
        bare, bayes = eb.robbins(data, monotone=False), (counts + 2) / (1 + 1 / scale)
        line(f"Gamma(2), mean {2 * scale:g}", theta, eb.robbins(data), bare, counts, bayes)
