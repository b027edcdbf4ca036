"""A Flax network predicts each item's quality, and shrinkage blends that with the item's ratings.

Ratings arrive in mini-batches of rows. Running sums keep what each item has had so far, and the
network is trained through `fit` to predict the centre and the scale of each item's prior. Then the
model is saved, and serves one item. The data are simulated. Needs flax.
"""

import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
from flax import linen as nn
from flax import serialization

import jaxeb as eb

rng = np.random.default_rng(0)
ITEMS = 8000


def simulate(k):
    """Items' features, and their true quality."""
    x = rng.normal(size=(k, 3))
    spread = 0.5 * np.exp(0.5 * np.tanh(x[:, 2]))
    return x, np.sin(2 * x[:, 0]) + np.tanh(x[:, 1]) * x[:, 2] + rng.normal(0, spread)


def ratings(quality, rows):
    """A mini-batch: each row is one rating, and the id of its item."""
    ids = rng.integers(len(quality), size=rows)
    return rng.normal(quality[ids], 2), ids


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.tanh(nn.Dense(16)(nn.tanh(nn.Dense(16)(x))))
        # Noisy ratings say far less about the scale, so it gets a simpler model.
        log_scale = nn.Dense(1, use_bias=False, kernel_init=nn.initializers.zeros)(nn.tanh(x))
        return {"offset": nn.Dense(1)(hidden)[..., 0], "scale_offset": log_scale[..., 0]}


network, optimizer = Network(), optax.adam(optax.cosine_decay_schedule(0.02, 1000))
prior = eb.NormalPrior(mean=0.0)  # the network has its own intercept
x, quality = simulate(ITEMS)


def loss(params, sums):
    """The marginal likelihood, at the variance that best fits what the network leaves over."""
    fit = eb.fit(sums.normal(), prior, **network.apply(params, x), method="ml")
    return -fit.log_marginal / ITEMS


@jax.jit
def step(params, state, sums, values, ids):
    sums += eb.aggregate(values, ids, size=ITEMS)  # `sums.decayed(0.99)` would forget old ratings
    updates, state = optimizer.update(jax.grad(loss)(params, sums), state)
    return optax.apply_updates(params, updates), state, sums


params = jax.jit(network.init)(jax.random.key(0), x)
state, sums = optimizer.init(params), eb.aggregate(*ratings(quality, 5 * ITEMS), size=ITEMS)
for _ in range(1000):
    params, state, sums = step(params, state, sums, *ratings(quality, 64))

# A network fits its own items too well, so learn the prior's variance from others.
x, quality = simulate(ITEMS)
data = eb.aggregate(*ratings(quality, 10 * ITEMS), size=ITEMS).normal()
fit = eb.fit(data, prior, **jax.jit(network.apply)(params, x))

with tempfile.TemporaryDirectory() as folder:
    eb.save(Path(folder, "prior.jaxeb"), fit, data=False)
    Path(folder, "network").write_bytes(serialization.to_bytes(params))
    fit = eb.load(Path(folder, "prior.jaxeb"))
    params = serialization.from_bytes(params, Path(folder, "network").read_bytes())


@jax.jit
def serve(x, y, se):
    """One new item's estimate and interval. Nothing is refitted."""
    terms = network.apply(params, x)
    item = fit.predict(eb.Normal([y], se=se), **terms)
    lower, upper = item.interval()
    return terms["offset"], item.mean[0], lower[0], upper[0]


x, quality = simulate(2000)
se = 2 / np.sqrt(rng.integers(1, 20, 2000))
y = rng.normal(quality, se)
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
