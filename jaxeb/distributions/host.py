"""Distributions on the host in float64, on a link's scale, and how likely one is below another.

Probabilities are held as normal scores, Φ⁻¹(p), which keep both tails. Units run along the last
axis.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
lazy from scipy import special

from jaxeb.distributions.links import FAR, LINKS

type Floats = np.ndarray

HUGE = 1e12
"""A shape this large stands for infinity."""

_LINKS: dict[str, tuple[Callable[[Floats], Floats], Callable[[Floats], Floats]]] = {
    "real": (np.positive, np.positive),
    "positive": (np.log, np.exp),
    "probability": (lambda p: special.logit(p), lambda z: special.expit(z)),
}
_FARTHEST = 37.0  # the last score whose tail float64 holds
_MARKS = 2.2 * np.sinh(np.linspace(-2.1, 2.1, 22))[:, None]  # scores, close together near 0
_NEARLY_NORMAL = 30  # from this shape on, a corrected signed deviance is good to 0.003


def linked(domain: str, theta: Floats) -> Floats:
    """θ on the link's scale, and ±`FAR` at the ends of its range."""
    with np.errstate(divide="ignore"):
        z = _LINKS[domain][0](np.clip(theta, LINKS[domain].lowest, LINKS[domain].highest))
    return z if domain == "real" else np.clip(z, -FAR, FAR)


def unlinked(domain: str, z: Floats) -> Floats:
    """The inverse of `linked`."""
    with np.errstate(over="ignore"):
        return _LINKS[domain][1](z)


class HostNormal(NamedTuple):
    """A normal distribution."""

    mean: Floats
    sd: Floats

    def score(self, z: Floats) -> Floats:
        """The score of P(Z ≤ z)."""
        return (z - self.mean) / self.sd


class HostStudent(NamedTuple):
    """Student's t, as normals whose variances are `se`² times these, along the first axis."""

    mean: Floats
    se: Floats
    variances: Floats
    weights: Floats

    def normals(self) -> list[HostNormal]:
        """Those normals."""
        return [HostNormal(self.mean, self.se * np.sqrt(x)) for x in self.variances]


class HostGammaOrBeta(NamedTuple):
    """mode + log(Gamma(a)/a) − log(Gamma(b)/b): a beta's logit, or a gamma's log if b is HUGE."""

    mode: Floats
    a: Floats | float
    b: Floats | float

    def score(self, z: Floats) -> Floats:
        """The score of P(Z ≤ z)."""
        x, a, b = np.broadcast_arrays(z - self.mode, self.a, self.b)
        scores, large = np.empty(x.shape), np.minimum(a, b) >= _NEARLY_NORMAL
        for part, formula in ((large, _signed_deviance), (~large, _incomplete_beta)):
            scores[part] = formula(x[part], a[part], b[part])
        return np.clip(scores, -_FARTHEST, _FARTHEST)

    def landmarks(self) -> Floats:
        """Points that lie roughly at the scores `_MARKS`."""

        def distance(marks: Floats, shape: Floats | float) -> Floats:
            ratio = np.abs(marks) / np.sqrt(shape)
            return np.where(marks > 0, np.log1p(ratio + ratio**2 / 2), ratio + ratio**2 / 6)

        reach = np.hypot(distance(_MARKS, self.a), distance(-_MARKS, self.b))
        return self.mode + np.sign(_MARKS) * reach

    def draw(self, rng: np.random.Generator, shape: tuple[int, int]) -> Floats:
        """Random draws."""
        log_gamma = lambda a: np.log(rng.gamma(a + 1, 1 / a, shape)) - rng.exponential(1 / a, shape)
        return self.mode + log_gamma(self.a) - log_gamma(self.b)


def _signed_deviance(x: Floats, a: Floats, b: Floats) -> Floats:
    sign, small, total = np.where(a <= b, 1, -1), np.minimum(a, b), a + b
    t = np.clip(sign * x, -500, 500)
    half = total * np.log1p(small / total * np.expm1(t)) - small * t
    return np.sign(x) * np.sqrt(2 * np.maximum(half, 0)) + (b - a) / (3 * np.sqrt(a * b * total))


def _incomplete_beta(x: Floats, a: Floats, b: Floats) -> Floats:
    logit = x + np.log(a / b)
    mirrored = logit > 0  # near 1, the argument would lose its digits
    a, b, share = np.where(mirrored, b, a), np.where(mirrored, a, b), special.expit(-np.abs(logit))
    scores = special.ndtri(special.betainc(a, b, share))
    far = scores > 7
    scores[far] = -special.ndtri(special.betaincc(a[far], b[far], share[far]))
    return np.where(mirrored, -scores, scores)


class HostTabulated(NamedTuple):
    """Any continuous distribution, by its scores at sorted knots.

    Each unit's is multiplied by its `scale`, and then moved by its `shift`.
    """

    shift: Floats
    knots: Floats
    scores: Floats
    scale: Floats | float = 1.0

    @classmethod
    def of(cls, shift: Floats, knots: Floats, logs: Floats) -> Self:
        """From the log density between the knots, up to a constant. NaN counts as no density."""
        logs = np.where(logs < np.inf, logs.astype(float), -np.inf)
        masses = np.exp(logs - logs.max()) * np.diff(knots)
        below = np.append(0, np.cumsum(masses))
        above = np.append(np.cumsum(masses[::-1])[::-1], 0)
        return cls(shift, knots, score_of(below / below[-1], above / below[-1]))

    def score(self, z: Floats) -> Floats:
        """The score of P(Z ≤ z)."""
        return np.interp((z - self.shift) / self.scale, self.knots, self.scores)

    def landmarks(self) -> Floats:
        """The points at the scores `_MARKS`."""
        return self.shift + self.scale * np.interp(_MARKS, self.scores, self.knots)

    def draw(self, rng: np.random.Generator, shape: tuple[int, int]) -> Floats:
        """Random draws."""
        return self.shift + self.scale * np.interp(rng.normal(size=shape), self.scores, self.knots)


class HostMixture(NamedTuple):
    """A mixture of normals and point masses, scaled and moved as `HostTabulated` is.

    Attributes:
        pinned: Which components stay at each unit's `offset`, whatever its shift and scale.
    """

    shift: Floats
    points: Floats
    sds: Floats
    weights: Floats
    scale: Floats | float = 1.0
    pinned: np.ndarray | None = None
    offset: Floats | float = 0.0

    def score(self, z: Floats, noise: Floats | float = 0.0) -> Floats:
        """The score of P(Z ≤ z), after adding normal noise with this sd."""
        gap, noise = (z - self.shift) / self.scale, noise / self.scale
        column = lambda x: x.reshape(-1, *(1,) * gap.ndim)
        gaps = gap - column(self.points)
        if self.pinned is not None:
            gaps = np.where(column(self.pinned), (z - self.offset) / self.scale, gaps)
        scores = gaps / np.hypot(column(self.sds), noise)
        return _average(column(self.weights), np.where(np.isnan(scores), np.inf, scores))

    def curve(self) -> HostTabulated:
        """The same distribution, tabulated. The components must have some width."""
        knots = np.unique(self.points + self.sds * _MARKS)
        knots = np.append(knots[: -1 : len(knots) // 4000 + 1], knots[-1])
        scores = self._replace(shift=np.zeros(1), scale=1.0).score(knots)
        return HostTabulated(self.shift, knots, scores, self.scale)

    def draw(self, rng: np.random.Generator, shape: tuple[int, int]) -> Floats:
        """Random draws."""
        index = rng.choice(len(self.weights), shape, p=self.weights)
        draws = self.points[index] + self.sds[index] * rng.normal(size=shape)
        draws = self.shift + self.scale * draws
        return draws if self.pinned is None else np.where(self.pinned[index], self.offset, draws)


type HostDistribution = HostMixture | HostGammaOrBeta | HostTabulated
type HostThreshold = HostNormal | HostStudent | HostGammaOrBeta


def score_of(below: Floats, above: Floats) -> Floats:
    """The score of a probability, given it and its complement."""
    size = np.minimum(-special.ndtri(np.minimum(below, above)), _FARTHEST)
    return np.where(below < above, -size, size)


def _average(weights: Floats, scores: Floats) -> Floats:
    """The score of a weighted average of probabilities, along the first axis."""
    if len(scores) == 1:
        return scores[0]
    tail, low = special.ndtr(-np.abs(scores)), scores < 0
    total = lambda small: np.sum(weights * np.where(small, tail, 1 - tail), axis=0)
    return score_of(total(low), total(~low))


def _same_tail(first: HostDistribution, second: HostNormal | HostGammaOrBeta) -> str | None:
    """Which shape is finite, if both are gammas' logs of one sign."""
    if isinstance(first, HostGammaOrBeta) and isinstance(second, HostGammaOrBeta):
        for finite, other in ("ab", "ba"):
            if all(np.all(getattr(law, other) == HUGE) for law in (first, second)):
                return finite
    return None


def cost(first: HostDistribution, second: HostThreshold) -> float:
    """About how many microseconds `below` takes for one unit."""
    if isinstance(second, HostStudent):
        return sum(cost(first, normal) for normal in second.normals())
    if isinstance(first, HostMixture) and (isinstance(second, HostNormal) or not first.sds.any()):
        return len(first.points) * (0.1 if isinstance(second, HostNormal) else 0.5)
    return 1.0 if _same_tail(first, second) else 25.0


def below(first: HostDistribution, second: HostThreshold) -> Floats:
    """The score of P(first < second), for independent draws."""
    if isinstance(second, HostStudent):
        return _average(second.weights, np.stack([below(first, x) for x in second.normals()]))
    if isinstance(first, HostMixture):
        if isinstance(second, HostNormal):
            return first.score(second.mean, second.sd)
        if not first.sds.any():
            scores = second.score(first.shift + first.scale * first.points[:, None])
            return -_average(first.weights[:, None], scores)
        first = first.curve()
    elif isinstance(first, HostGammaOrBeta) and isinstance(second, HostGammaOrBeta):
        # The difference of two gammas' logs is a beta's logit: the negative binomial, and F.
        match _same_tail(first, second):
            case "a":
                return HostGammaOrBeta(first.mode, first.a, second.a).score(second.mode)
            case "b":
                return HostGammaOrBeta(first.mode, second.b, first.b).score(second.mode)
    return _by_cells(first, second)


def _by_cells(
    first: HostGammaOrBeta | HostTabulated, second: HostNormal | HostGammaOrBeta
) -> Floats:
    """Sum over cells that resolve both distributions, however unequal their widths."""
    marks = (
        second.mean + second.sd * _MARKS if isinstance(second, HostNormal) else second.landmarks()
    )
    edges = np.sort(np.concatenate(np.broadcast_arrays(first.landmarks(), marks)), axis=0)
    own = np.pad(first.score(edges), ((1, 1), (0, 0)), constant_values=(-np.inf, np.inf))
    other = np.pad(second.score(edges), ((1, 1), (0, 0)), mode="edge")
    tail, low = special.ndtr(-np.abs(own)), own < 0
    masses = np.diff(np.where(low, tail, -tail), axis=0) + (low[:-1] & ~low[1:])
    return -_average(np.maximum(masses, 0), (other[:-1] + other[1:]) / 2)
