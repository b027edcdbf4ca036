"""Search random designs for a unit whose empirical Bayes risk the default fit raises above its V.

With d = y − estimate and d₀ the same under the true prior, risk = V + E d² − 2 E[d d₀]. So Morris's
(9) holds exactly when Q = E d² / 2 E[d d₀] is at most 1. Stein's rule has Q = 1/2.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

import jaxeb as eb

jax.config.update("jax_enable_x64", True)  # a precise unit moves by less than float32 resolves
DESIGNS, K, REPLICATES = 100, 32, 1500
rng = np.random.default_rng(0)
X = rng.normal(size=(K, 2))
RULES = {
    "known mean": lambda data: eb.fit(data, eb.NormalPrior(mean=0.0)).mean,
    "intercept": lambda data: eb.fit(data, eb.NormalPrior()).mean,
    "intercept and 2 covariates": lambda data: eb.fit(data, eb.NormalPrior(), covariates=X).mean,
}


def loss(square, estimate, theta, data):
    """d², or d·d₀. The true prior's variance is 1."""
    move = data.y - estimate
    return move * jnp.where(square, move, data.y / (1 + data.se**-2))


# Variances spread over up to six decades: at random, or all equal but for one precise unit.
decades = rng.uniform(0, 6, (DESIGNS, 1))
place = np.where(np.arange(DESIGNS)[:, None] % 2, rng.random((DESIGNS, K)), np.arange(K) == 0)
variances = 10 ** (rng.uniform(-2, 2, (DESIGNS, 1)) - decades * place)
where = np.arange(K) < rng.integers(6, K + 1, (DESIGNS, 1))
design = eb.Normal(np.zeros((DESIGNS, K)), se=variances**0.5, where=where)
truth = eb.NormalPrior(mean=0.0, variance=1.0)

print("| Model | Largest Q |\n|---|---|")
for name, rule in RULES.items():
    squares, products = (
        eb.evaluate(
            rule, design, truth, key=jax.random.key(0), replicates=REPLICATES, loss=Partial(loss, x)
        ).risk
        for x in np.array([True, False])
    )
    print(
        f"| {name} | {np.nanmax(np.where(products < 0, np.inf, squares / products / 2)):.2f} |",
        flush=True,
    )
