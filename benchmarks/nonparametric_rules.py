"""Mean squared errors of Tweedie's and Robbins's rules, beside their classical forms."""

import numpy as np
from mixture_coverage import EFFECTS
from scipy import optimize, special

import jaxeb as eb

rng = np.random.default_rng(1)  # the truths have their own generator


def lindsey(y, degree=5, bins=60):
    """Efron's (2011) recipe: a Poisson regression of a histogram on a polynomial."""
    counts, edges = np.histogram(y, bins)
    scaled = lambda x: 2 * (x - edges[0]) / (edges[-1] - edges[0]) - 1
    basis = np.polynomial.legendre.legvander(scaled((edges[1:] + edges[:-1]) / 2), degree)[:, 1:]

    def loss(coef):
        logs = special.log_softmax(basis @ coef)
        return -counts @ logs / len(y), (np.exp(logs) - counts / len(y)) @ basis

    coef = optimize.minimize(loss, np.zeros(degree), jac=True).x
    slope = np.polynomial.Legendre([0, *coef], domain=edges[[0, -1]]).deriv()
    return y + slope(y)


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
