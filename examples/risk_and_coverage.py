"""Draw what Morris (1986) claims of four shrinkage rules, and where the claims fail.

The last two panels bear on his open problem: a rule that is both empirical Bayes minimax and
consistent. The default fit appears to be one. That is evidence from simulation, not a proof.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxeb as eb

evaluate = partial(eb.evaluate, key=jax.random.key(0))
fit = lambda data: eb.fit(data, eb.NormalPrior(mean=0.0))
STEIN = {
    "James-Stein (7)": partial(eb.james_stein, positive_part=False),
    "Hudson-Berger (8)": partial(eb.hudson_berger, positive_part=False),
    "Morris (10)": partial(eb.morris_minimax, positive_part=False),
}
RULES = {**STEIN, "default fit": fit}


class MorrisInterval(NamedTuple):
    """Anything with `mean` and `interval` is scored as a `Fit` is."""

    mean: jax.Array
    sd: jax.Array

    def interval(self, level):
        margin = jax.scipy.special.ndtri((1 + level) / 2) * self.sd
        return self.mean - margin, self.mean + margin


def stein_interval(data, corrected):
    """Stein's rule ± z·sd for se = 1, with or without a term for the error in its shrinkage."""
    k = data.observed.sum()
    shrinkage = jnp.minimum((k - 2) / jnp.sum(data.y**2), (k - 2) / k if corrected else 1)
    variance = 1 - shrinkage + corrected * 2 * shrinkage**2 / (k - 2) * data.y**2
    return MorrisInterval((1 - shrinkage) * data.y, jnp.sqrt(variance))


INTERVALS = {
    "Stein, plugged in": partial(stein_interval, corrected=False),
    "Stein, corrected (12)": partial(stein_interval, corrected=True),
}


def design(variances):
    """One dataset per list of variances. Shorter ones are padded with unobserved units."""
    k = max(map(len, variances))
    se = np.sqrt([[*v, *[np.inf] * (k - len(v))] for v in variances])
    return eb.Normal(np.zeros(se.shape), se=se)


figure, axes = plt.subplots(2, 3, figsize=(14, 8), layout="constrained")
panels = iter(axes.flat)
COLOURS = dict(zip([*RULES, *INTERVALS], ["C0", "C1", "C2", "k", "C3", "C4"], strict=True))


def draw(title, x, curves, bound=1.0, **labels):
    ax = next(panels)
    for name, curve in curves.items():
        ax.plot(x, curve, color=COLOURS[name], label=name)
    ax.axhline(bound, color="grey", linestyle=":")
    ax.set(title=title, **labels)
    ax.legend(frameon=False)


# Frequentist risk: θ is fixed, at 0 but for the last unit. The sweep is (distance, design).
distances, variances = np.linspace(0, 20, 21), np.array([[1] * 9 + [10], [0.1] + [1] * 9])
theta = distances[:, None, None] * np.eye(10)[-1]
results = evaluate(STEIN, design(variances), theta, replicates=10_000)
summed = {name: r.total_risk[:, 0] / variances[0].sum() for name, r in results.items()}
weighted = {name: np.mean(r.risk[:, 1] / variances[1], axis=-1) for name, r in results.items()}
labels = {"xlabel": "θ of the last unit", "ylabel": "risk / raw risk"}
draw("Summed loss, one noisy unit: only (8) is minimax", distances, summed, **labels)
draw("Loss over V, one precise unit: (8) is not minimax", distances, weighted, **labels)

# Empirical Bayes risk: θ is drawn too. One sweep holds the designs of the other four panels.
alphas, sizes = np.geomspace(0.01, 30, 12), np.array([6, 12, 30, 60, 120])
thirds = np.array([0.25, 1, 4])
cases = [(v, alpha) for v in ([1] * 100, [0.1] + [1] * 9) for alpha in alphas]
cases += [(np.tile(thirds, k // 3), 1.0) for k in sizes]
equal, precise, growing = slice(0, 12), slice(12, 24), slice(24, None)
designs = design([v for v, _ in cases])
truth = eb.NormalPrior(mean=0.0, variance=[alpha for _, alpha in cases])
results = evaluate({**RULES, **INTERVALS}, designs, truth, replicates=500)

labels = {"xlabel": "prior variance", "xscale": "log", "ylabel": "coverage"}
coverage = {name: results[name].mean_coverage[equal] for name in [*INTERVALS, "default fit"]}
draw("Nominal 95% intervals for 100 units", alphas, coverage, 0.95, **labels)

labels["ylabel"] = "worst unit's risk / V"
worst = {name: np.nanmax(results[name].risk / designs.se**2, axis=-1)[precise] for name in RULES}
draw("Each unit's risk ≤ V: (7) and (8) break (9)", alphas, worst, yscale="log", **labels)
close_up = {name: worst[name] for name in ("Morris (10)", "default fit")}
draw("Evidence that the default keeps (9)", alphas, close_up, **labels)

by_third = lambda result: np.nanmean(np.reshape(result.risk[growing], (len(sizes), -1, 3)), axis=1)
excess = {name: np.max(by_third(results[name]) * (1 + 1 / thirds), axis=-1) - 1 for name in RULES}
labels |= {"xlabel": "units", "ylabel": "worst excess over the Bayes risk", "yscale": "log"}
draw("Evidence that only the default is consistent", sizes, excess, np.nan, **labels)

figure.savefig("risk_and_coverage.png", dpi=110)
for name in RULES:
    print(f"{name:18} worst risk / V {worst[name].max():.2f}, over Bayes {excess[name][-1]:.1%}")
