"""Error rates of `discoveries`, and coverage of `ranks` and `total`. It takes several minutes.

python benchmarks/decision_coverage.py [name of a prior ...] [k ...]
"""

import sys
from functools import partial

import jax
import numpy as np
from mixture_coverage import EFFECTS, RATIOS, normal, poisson, rng
from scipy.stats import rankdata

import jaxeb as eb

KEY = jax.random.key(0)
DRAWS = 79  # the limits are then exactly the second draws from each end
DATASETS = {20: 200, 200: 100, 2000: 100}
UNITS_RANKED = 4000  # per truth, since each dataset checks k ranks
NORMAL = normal, 2.0, 0.0, {name: EFFECTS[name] for name in ("N(0, 1)", "t3", "sparse")}
COUNTS = poisson, 5.0, 1.0, {name: RATIOS[name] for name in ("gamma(2)", "lognormal")}
MODELS = {
    "NormalPrior": (eb.NormalPrior(), *NORMAL),
    "GammaPrior": (eb.GammaPrior(), *COUNTS),
    "ScaleMixturePrior": (eb.ScaleMixturePrior(), *NORMAL),
    "PointNormalPrior": (eb.PointNormalPrior(), *NORMAL),
    "NonparametricPrior": (eb.NonparametricPrior(), *NORMAL),
    "LogSplinePrior": (eb.LogSplinePrior(), *NORMAL),
}


def inside(summary, truth):
    return np.asarray((summary.lower <= truth) & (truth <= summary.upper))


@partial(jax.jit, static_argnums=0)
def with_own_keys(function, fit, **per_dataset):
    """A batched call shares its random numbers, so its Monte Carlo error would not average out."""
    keys = jax.random.split(KEY, len(fit.status))
    return jax.vmap(partial(function, draws=DRAWS))(fit, keys, **per_dataset)


def measure(fit, theta, threshold):
    """Shares of opposite and of wrong signs; coverage of ranks, totals and winners' totals."""
    signs = np.asarray(eb.discoveries(fit, threshold=threshold))
    share = lambda wrong: np.mean(wrong.sum(-1) / np.maximum(np.abs(signs).sum(-1), 1))
    agreement = signs * (theta - threshold)

    some = -(-UNITS_RANKED // theta.shape[-1])
    ranks = with_own_keys(eb.ranks, jax.tree.map(lambda x: x[:some], fit))
    # Equal effects are put in the units' order, which is a random one.
    true_ranks = rankdata(theta[:some], "ordinal", axis=-1)

    def covered(weights):
        total = with_own_keys(eb.total, fit, weights=np.float32(weights))
        return inside(total, np.sum(weights * theta, axis=-1))[weights.any(-1)].mean()

    return (
        share(agreement < 0),
        share((agreement <= 0) & (signs != 0)),
        inside(ranks, true_ranks).mean(),
        covered(np.ones_like(theta)),
        covered(signs > 0),
    )


if __name__ == "__main__":
    names = [word for word in sys.argv[1:] if word in MODELS] or list(MODELS)
    sizes = [int(word) for word in sys.argv[1:] if word not in MODELS] or list(DATASETS)
    print(f"Each cell lists k = {sizes}.")
    print("| Prior | Truth | Opposite signs | Wrong signs | Ranks | Total | Winners' total |")
    for name in names:
        prior, observe, setting, threshold, truths = MODELS[name]
        for truth, draw in truths.items():
            found = []
            for k in sizes:
                # A cell's data don't depend on which others are asked for.
                rng.bit_generator.state = np.random.PCG64(k).state
                theta, data = observe(draw((DATASETS[k], k)), setting, None)
                found.append(measure(eb.fit(data, prior), theta, threshold))
            cells = (", ".join(f"{x:.2f}" for x in column) for column in zip(*found, strict=True))
            print(f"| `{name}` | {truth} | {' | '.join(cells)} |", flush=True)
