"""The gamma or beta posteriors under a `LinkedPrior`."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxeb.core.pytree import static
from jaxeb.distributions.base import Affine, Distribution, Either
from jaxeb.distributions.gamma_beta import LogGammaOrLogitBeta, Unlinked
from jaxeb.distributions.links import Link
from jaxeb.distributions.mixture import Family
from jaxeb.distributions.normal import Gaussian
from jaxeb.families.conjugate.likelihood import Mix, Node, Posteriors
from jaxeb.families.linked.pair import Pair
from jaxeb.numerics.linalg import matmul, squared_norms
from jaxeb.runtime.loops import select


class LinkedPosteriors(Posteriors):
    """Gamma or beta posteriors. As a family, `at` gives their moments in units of `anchor`."""

    pair: Pair
    columns: Array
    anchor: Array
    vanished: Array  # variances of exactly 0, which put no bound on the precision
    peak: Node
    link: Link = static()

    def _shift(self, node: Node) -> Array:
        coef = node.coef if node.step is None else node.coef + node.step
        return matmul(self.columns.T, coef)

    def at(self, node: Node) -> Gaussian:
        mean, variance = self.pair.moments(self._shift(node), node.spread, self.anchor)
        return Gaussian(mean - 1, variance)

    def shapes(self, node: Node) -> LogGammaOrLogitBeta:
        """The posteriors on the link's scale, less that of `anchor` if the link is the log."""
        shift = matmul(self.columns.T, node.coef)
        spread = jnp.maximum(node.spread, jnp.finfo(shift.dtype).eps ** 2)
        if node.step is None:
            return self.pair.shapes(shift, spread, self.anchor)
        # Near a spread of 0 the posteriors are narrower than the gaps between the coefficients'
        # points. Widen them, and draw the points in to keep the total variance.
        variance = squared_norms(matmul(node.coef_root, self.columns))
        own = self.pair.link_variance(shift, node.spread)
        share = jnp.maximum(node.blur**2 - own / jnp.maximum(variance, own), 0)  # type: ignore[operator]
        shift += jnp.sqrt(1 - share) * matmul(self.columns.T, node.step)
        return self.pair.shapes(shift, spread, self.anchor).widened(share * variance)

    def combine(self, mix: Mix) -> Distribution:
        excess, sd = mix(self).mean_and_sd()
        # Where the mean may be infinite, it is taken at the peak.
        at_peak = self.at(self.peak).mean_and_sd()
        excess, sd = select(
            self.vanished, at_peak, (jnp.where(sd < jnp.inf, excess, at_peak[0]), sd)
        )
        mean, sd = self.pair.summaries(1 + excess, sd, self.anchor)
        unit = self.pair.unit(self.anchor)
        smooth = Unlinked(mix(_OnLinkScale(self)), mean, sd, self.link)
        point = Gaussian(mean, jnp.zeros_like(mean))
        return Affine(Either(sd > 0, smooth, point), jnp.zeros_like(unit), unit)

    def shrinkage(self, node: Node) -> Array:
        return self.pair.shrinkage(self._shift(node), node.spread)

    def sample(self, key: Array, node: Node) -> Array:
        jitter, key = jax.random.split(key)
        if node.step is not None and node.blur is not None:
            noise = jax.random.normal(jitter, node.coef.shape, node.coef.dtype)
            step = jnp.sqrt(1 - node.blur**2) * node.step + node.blur * matmul(
                node.coef_root.T, noise
            )
            node = Node(node.spread, node.coef + step, node.coef_root)
        return self.pair.unit(self.anchor) * self.link.inverse(self.shapes(node).sample(key))


class _OnLinkScale(Family):
    posteriors: LinkedPosteriors

    def at(self, node: Node) -> LogGammaOrLogitBeta:
        return self.posteriors.shapes(node)
