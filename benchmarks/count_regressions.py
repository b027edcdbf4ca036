"""The default's accuracy on Poisson regressions, against a long run of NumPyro's NUTS."""

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import MCMC, NUTS

import jaxeb as eb

rng = np.random.default_rng


def designs():
    level, x = np.arange(128) % 32, rng(8).normal(size=(128, 30))
    dummies, z = np.eye(32)[level][:, 1:], rng(9).normal(size=128)

    def by_level(seed, mean):
        effects = np.exp(rng(seed + 1).normal(0, 0.7, 32))[level]
        return rng(seed).poisson(mean * effects * rng(seed + 2).gamma(10, 0.1, 128))

    def few(seed, mean, q):
        return rng(seed).poisson(mean * np.exp(x[:30, :q] @ rng(2).normal(0, 0.3, q))), x[:30, :q]

    yield "2 covariates", *few(4, 0.25, 2)
    yield "5 covariates", *few(1, 0.4, 5)
    rates = 1.5 * np.exp(x @ rng(2).normal(0, 0.1, 30)) * rng(3).gamma(10, 0.1, 128)
    yield "30 covariates", rng(1).poisson(rates), x
    yield "31 dummies", by_level(3, 1.5), dummies
    yield "31 dummies", by_level(0, 0.5), dummies
    both = np.c_[dummies, np.eye(4)[np.arange(128) // 32][:, 1:], z]
    yield "Two factors and a covariate", by_level(3, 1.4 * np.exp(0.3 * z)), both


@jax.enable_x64(True)
def by_nuts(y, x):
    """The rates' posterior means and sds under the default priors of docs/counts.md."""
    x = x - x.mean(axis=0)
    x = x @ np.linalg.inv(np.linalg.cholesky(x.T @ x / len(y))).T
    steps = np.arange(y.max())

    def potential(p):
        dispersion, eta = jnp.exp(p[1]), p[0] + x @ p[2:]
        height = jnp.log1p(steps * dispersion) @ np.sum(y > steps[:, None], axis=1)
        height += jnp.sum(y * eta - (y + 1 / dispersion) * jnp.log1p(dispersion * jnp.exp(eta)))
        height += p[0] - 1.5 * jax.nn.softplus(p[0]) - p[2:] @ p[2:] / (2 * 2.5**2)
        return -(height + p[1] - 2 * jnp.log1p(dispersion))

    kernel = NUTS(potential_fn=potential, dense_mass=True, target_accept_prob=0.9, max_tree_depth=7)
    chain = MCMC(kernel, num_warmup=3000, num_samples=60_000, progress_bar=False)
    chain.run(jax.random.key(0), init_params=jnp.zeros(2 + x.shape[1]))
    p = np.asarray(chain.get_samples())
    shape = np.exp(-p[:, 1:2])
    rate = 1 + shape * np.exp(-p[:, :1] - p[:, 2:] @ x.T)
    means = (y + shape) / rate
    return means.mean(axis=0), np.sqrt(np.mean(means / rate, axis=0) + means.var(axis=0))


if __name__ == "__main__":
    print("| Poisson design | Units | Events | Means, in sds | Sds |\n|---|---|---|---|---|")
    for name, y, x in designs():
        (mean, sd), fit = by_nuts(y, x), eb.fit(eb.Poisson(y), eb.GammaPrior(), covariates=x)
        errors = np.max(np.abs(fit.mean - mean) / sd), np.max(np.abs(fit.sd / sd - 1))
        print(f"| {name} | {len(y)} | {y.sum()} | {errors[0]:.3f} | {errors[1]:.1%} |", flush=True)
