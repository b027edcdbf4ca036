"""A Flax network predicts each item's quality, and shrinkage blends that with the item's ratings.

The network is trained through `fit`, on noisy ratings alone. Then it serves new items one at a
time. The data are simulated, so the errors are against the true qualities. Needs flax.
"""

import jax
import numpy as np
import optax
from flax import linen as nn

import jaxeb as eb

rng = np.random.default_rng(0)


def simulate(k):
    """Items' features, their mean rating and its standard error, and their true quality."""
    x = rng.normal(size=(k, 4))
    quality = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + rng.normal(0, 0.5, k)
    se = 2 / np.sqrt(rng.integers(1, 20, k))
    return x, rng.normal(quality, se), se, quality


class Centre(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.tanh(nn.Dense(32)(x))
        return nn.Dense(1)(x)[..., 0]


network, optimizer = Centre(), optax.adam(optax.cosine_decay_schedule(0.02, 1500))
prior = eb.NormalPrior(mean=0.0)  # the network has its own intercept


def loss(params, x, y, se):
    """The marginal likelihood, at the variance that best fits what the network leaves over."""
    fit = eb.fit(eb.Normal(y, se=se), prior, offset=network.apply(params, x), method="ml")
    return -fit.log_marginal / len(y)


@jax.jit
def step(params, state, x, y, se):
    updates, state = optimizer.update(jax.grad(loss)(params, x, y, se), state)
    return optax.apply_updates(params, updates), state


x, y, se, _ = simulate(20_000)
params = jax.jit(network.init)(jax.random.key(0), x)
state = optimizer.init(params)
for rows in rng.integers(15_000, size=(1500, 256)):
    params, state = step(params, state, x[rows], y[rows], se[rows])

# A network fits its own training rows too well, so learn the prior's variance from the others.
x, data = x[15_000:], eb.Normal(y[15_000:], se=se[15_000:])
fit = eb.fit(data, prior, offset=jax.jit(network.apply)(params, x))
print(f"The sd that the network leaves unexplained (truly 0.5): {fit.prior.variance**0.5:.2f}")


@jax.jit
def serve(x, y, se):
    """One new item's estimate and interval. Nothing is refitted."""
    centre = network.apply(params, x)
    item = fit.predict(eb.Normal([y], se=se), offset=centre)
    lower, upper = item.interval()
    return centre, item.mean[0], lower[0], upper[0]


x, y, se, quality = simulate(2000)
centre, estimate, lower, upper = np.transpose([serve(*item) for item in zip(x, y, se, strict=True)])
print(f"Covered by the 95% intervals: {np.mean((lower <= quality) & (quality <= upper)):.3f}")

shrunken = eb.fit(data, eb.NormalPrior()).predict(eb.Normal(y, se=se)).mean
print("Root mean square error on 2,000 held-out items:")
for name, guess in [
    ("Ratings alone", y),
    ("Shrinkage alone", shrunken),
    ("Network alone", centre),
    ("Network and shrinkage", estimate),
]:
    print(f"  {name}: {np.sqrt(np.mean((guess - quality) ** 2)):.3f}")
