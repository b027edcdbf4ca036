"""What a NumPy or SciPy user would write for each of the sweep's features.

Those marked `one_at_a_time` take a single dataset. The others take any batch.
"""

import numpy as np
from scipy import interpolate, optimize, special


def one_at_a_time(function):
    function.loops = True
    return function


def _design(y, x):
    ones = np.ones((*y.shape, 1), y.dtype)
    return ones if x is None else np.concatenate([ones, x], axis=-1)


def _least_squares(y, weights, x):
    """The weighted fit, and its variance."""
    if x is None:
        total = weights.sum(-1, keepdims=True)
        return (weights * y).sum(-1, keepdims=True) / total, 1 / total
    design = _design(y, x)
    weighted = (design * weights[..., None]).mT
    spread = design @ np.linalg.inv(weighted @ design)
    return (spread @ (weighted @ y[..., None]))[..., 0], (spread * design).sum(-1)


def reml(y, se, x):
    """Fisher scoring from a moment estimate, with no search for other peaks."""
    v = se * se
    variance = np.maximum(y.var(-1, keepdims=True) - v.mean(-1, keepdims=True), 0)
    for _ in range(50):
        w = 1 / (v + variance)
        centre, error = _least_squares(y, w, x)
        score = (w * (w * ((y - centre) ** 2 + error) - 1)).sum(-1, keepdims=True)
        old, variance = variance, np.maximum(variance + score / (w * w).sum(-1, keepdims=True), 0)
        if np.abs(variance - old).max() < 1e-4:
            break
    shrinkage = v * w
    return y - shrinkage * (y - centre), np.sqrt(shrinkage * (variance + shrinkage * error))


def _bayes_nodes(y, se, x, count=24):
    """The posteriors at variances within six sds of the moment estimate, and their weights."""
    v, df = se * se, y.shape[-1] - 1 - (0 if x is None else x.shape[-1])
    residuals = y - _least_squares(y, np.ones_like(y), x)[0]
    noise, sd = v.mean(-1, keepdims=True), (2 / df) ** 0.5
    peak = np.log(np.maximum(_squares(residuals) / df, noise))
    low, design = np.maximum(peak - 6 * sd, np.log(noise)), _design(y, x)
    logs, means, variances = [], [], []
    for share in np.arange(0.5, count, dtype=y.dtype) / count:
        total = np.exp(low + share * (peak + 8 * sd - low))
        w = 1 / (v + (total - noise))
        centre, error = _least_squares(y, w, x)
        log_det = np.linalg.slogdet((design * w[..., None]).mT @ design)[1]
        terms = np.sum(np.log(w) - w * (y - centre) ** 2, axis=-1, dtype=float)
        logs.append((terms - log_det)[..., None] / 2 + np.log(total))
        shrinkage = v * w
        means.append(y - shrinkage * (y - centre))
        variances.append(shrinkage * (total - noise + shrinkage * error))
    return special.softmax(logs, axis=0).astype(y.dtype), np.array(means), np.array(variances)


def _moments(weights, means, variances):
    mean = (weights * means).sum(0)
    return mean, np.sqrt((weights * (variances + (means - mean) ** 2)).sum(0))


def bayes(y, se, x):
    """A flat prior on the variance, integrated by the midpoint rule."""
    return _moments(*_bayes_nodes(y, se, x))


def bayes_intervals(y, se, x):
    """Two of Newton's steps from each normal limit."""
    weights, means, variances = nodes = _bayes_nodes(y, se, x)
    (mean, sd), sds, limits = _moments(*nodes), np.sqrt(variances), []
    for level, limit in (0.025, mean - 1.96 * sd), (0.975, mean + 1.96 * sd):
        for _ in range(2):
            z = (limit - means) / sds
            density = (weights / sds * np.exp(-z * z / 2)).sum(0) / (2 * np.pi) ** 0.5
            limit -= ((weights * special.ndtr(z)).sum(0) - level) / density
        limits.append(limit)
    return mean, limits


def tails(y, se, x):
    mean, sd = reml(y, se, x)
    return mean, special.ndtr(mean / sd)


def sample(y, se, x):
    """Independent draws, which leave out the error in the prior."""
    mean, sd = reml(y, se, x)
    return mean, mean + sd * np.random.default_rng(0).standard_normal((10, *y.shape), y.dtype)


def _maximum(loss, start):
    bounds = [(-15, 5)] + [(None, None)] * (len(start) - 1)
    return optimize.minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds).x


@one_at_a_time
def negative_binomial(counts, exposure, x):
    y, design = counts.astype(float), _design(counts, x)

    def parts(z):
        return np.exp(-z[0]), np.exp(design @ z[1:])

    def loss(z):
        a, rate = parts(z)
        mean = exposure * rate
        share = np.log(a / (a + mean))
        value = special.gammaln(a + y) - special.gammaln(a) + (a + y) * share + y * np.log(mean / a)
        by_a = special.digamma(a + y) - special.digamma(a) + share + (mean - y) / (a + mean)
        by_coef = design.T @ (a * (y - mean) / (a + mean))
        return -value.mean(), -np.r_[-a * by_a.sum(), by_coef] / len(y)

    start = np.r_[-1, np.log((y.sum() + 0.5) / exposure.sum()), np.zeros(design.shape[1] - 1)]
    a, rate = parts(_maximum(loss, start))
    return (a + y) / (a / rate + exposure)


@one_at_a_time
def beta_binomial(successes, trials, x):
    y, n, design = successes.astype(float), trials.astype(float), _design(successes, x)

    def parts(z):
        size, p = np.exp(-z[0]), special.expit(design @ z[1:])
        return size * p, size * (1 - p), size

    def loss(z):
        a, b, size = parts(z)
        value = special.betaln(a + y, b + n - y) - special.betaln(a, b)
        both = special.digamma(size) - special.digamma(size + n)
        by_a = special.digamma(a + y) - special.digamma(a) + both
        by_b = special.digamma(b + n - y) - special.digamma(b) + both
        by_coef = design.T @ ((by_a - by_b) * a * b / size)
        return -value.mean(), -np.r_[-(a * by_a + b * by_b).sum(), by_coef] / len(y)

    start = np.r_[-2, special.logit(y.sum() / n.sum()), np.zeros(design.shape[1] - 1)]
    a, _, size = parts(_maximum(loss, start))
    return (a + y) / (size + n)


def _moderated(s2, df, x):
    """Smyth's (2004) moments, for one df per dataset."""
    half = df[..., :1] / 2
    logs = np.log(s2) - special.digamma(half) + np.log(half)
    centre, _ = _least_squares(logs, np.ones_like(logs), x)
    residual_df = s2.shape[-1] - 1 - (0 if x is None else x.shape[-1])
    excess = ((logs - centre) ** 2).sum(-1, keepdims=True) / residual_df
    excess = np.maximum(excess - special.polygamma(1, half), 1e-4)
    shape = 0.5 + 1 / excess
    for _ in range(4):
        trigamma = special.polygamma(1, shape)
        shape += trigamma * (1 - trigamma / excess) / special.polygamma(2, shape)
    shape = shape.astype(s2.dtype)
    return (np.exp(centre + special.digamma(shape)) + half * s2) / (shape + half), shape + half


def moderated_variances(s2, df, x):
    return _moderated(s2, df, x)[0]


def moderated_t(s2, df, x):
    variances, half = _moderated(s2, df, x)
    t = 1 / np.sqrt(variances)
    return t, 2 * special.stdtr(2 * half, -t)


def _em(likelihood, steps=50):
    """Mixture weights, by a fixed number of EM steps. That is far from converged."""
    weights = np.full(likelihood.shape[1], 1 / likelihood.shape[1], likelihood.dtype)
    for _ in range(steps):
        weights *= (1 / (likelihood @ weights + 1e-30)) @ likelihood / len(likelihood)
    return weights


@one_at_a_time
def scale_mixture(y, se, x):
    variances = np.r_[0, np.geomspace(se.min() / 10, 2 * np.abs(y).max(), 23) ** 2].astype(y.dtype)
    precision = 1 / (se[:, None] ** 2 + variances)
    likelihood = np.sqrt(precision) * np.exp(-0.5 * y[:, None] ** 2 * precision)
    weights = _em(likelihood)
    return y * ((likelihood * precision) @ (weights * variances)) / (likelihood @ weights)


def _on_a_grid(y, se):
    support = np.linspace(y.min() - 3 * se.max(), y.max() + 3 * se.max(), 100, dtype=y.dtype)
    return support, np.exp(np.maximum(-0.5 * ((y[:, None] - support) / se[:, None]) ** 2, -30))


@one_at_a_time
def grid_mixture(y, se, x):
    support, likelihood = _on_a_grid(y, se)
    weights = _em(likelihood)
    return likelihood @ (weights * support) / (likelihood @ weights)


@one_at_a_time
def log_spline(y, se, x):
    """Efron's (2016) penalised natural spline on a grid of 100, by L-BFGS."""
    support, likelihood = _on_a_grid(y, se)
    knots = np.linspace(support[0], support[-1], 6)
    basis = interpolate.CubicSpline(knots, np.eye(6)[:, 1:], bc_type="natural")(support)
    basis = (basis - basis.mean(0)) / basis.std(0) / 10
    weights = lambda coef: special.softmax(basis @ coef).astype(y.dtype)

    def loss(coef):
        w, length = weights(coef), np.linalg.norm(coef)
        marginal = likelihood @ w + 1e-30
        slope = (w * ((1 / marginal) @ likelihood - len(y))) @ basis - coef / length
        return (length - np.log(marginal).sum(dtype=float)) / len(y), -slope / len(y)

    best = weights(optimize.minimize(loss, np.ones(5), jac=True, method="L-BFGS-B").x)
    return likelihood @ (best * support) / (likelihood @ best)


@one_at_a_time
def point_normal(y, se, x):
    y, v = y.astype(float), se.astype(float) ** 2
    null = np.exp(-0.5 * y * y / v) / np.sqrt(v)

    def parts(z):
        total = v + np.exp(z[0])
        slab = special.expit(z[1]) * np.exp(-0.5 * y * y / total) / np.sqrt(total)
        marginal = slab + special.expit(-z[1]) * null
        return marginal, slab / marginal, total

    def loss(z):
        marginal, share, total = parts(z)
        by_variance = np.mean(share * (y * y / total - 1) / total) * np.exp(z[0]) / 2
        return -np.log(marginal).mean(), -np.r_[by_variance, share.mean() - special.expit(z[1])]

    _, share, total = parts(_maximum(loss, np.zeros(2)))
    return share * y * (1 - v / total)


@one_at_a_time
def laplace_prior(y, se, x):
    """Any prior's density on a grid of 100, with its scale found by Brent's method."""
    support, likelihood = _on_a_grid(y, se)
    weights = lambda t: special.softmax(-np.abs(support) / np.exp(t)).astype(y.dtype)
    loss = lambda t: -np.log(likelihood @ weights(t) + 1e-30).sum(dtype=float)
    best = weights(optimize.minimize_scalar(loss, bounds=(-3, 3)).x)
    return likelihood @ (best * support) / (likelihood @ best)


@one_at_a_time
def own_likelihood(y, se, x):
    """Any likelihood on a grid of 100, under a normal prior found by L-BFGS."""
    support, likelihood = _on_a_grid(y, se)

    def weights(z):
        scores = (support - z[1]) / np.exp(z[0])
        return special.softmax(-scores * scores / 2).astype(y.dtype), scores

    def loss(z):
        w, scores = weights(z)
        marginal = likelihood @ w + 1e-30
        excess = w * ((1 / marginal) @ likelihood / len(y) - 1)
        gradient = np.array([excess @ scores**2, excess @ scores / np.exp(z[0])], float)
        return -np.log(marginal).mean(dtype=float), -gradient

    best, _ = weights(_maximum(loss, np.zeros(2)))
    return likelihood @ (best * support) / (likelihood @ best)


def _squares(z):
    return np.einsum("...i,...i->...", z, z)[..., None]


def james_stein(y, se, x=None):
    return y * np.maximum(1 - (y.shape[-1] - 2) / _squares(y / se), 0)


def sure(y, se, x, rule=james_stein, step=1e-6):
    """For any rule, by a finite difference in each unit."""
    y = y.astype(float)
    estimate, slopes = rule(y, se), np.empty_like(y)
    for unit in range(y.shape[-1]):
        y[..., unit] += step
        slopes[..., unit] = (rule(y, se)[..., unit] - estimate[..., unit]) / step
        y[..., unit] -= step
    return np.sum((estimate - y) ** 2 + se * se * (2 * slopes - 1), axis=-1)


def hudson_berger(y, se, x=None):
    v = se * se
    return y * np.maximum(1 - (y.shape[-1] - 2) / _squares(y / v) / v, 0)


def morris_minimax(y, se, x=None):
    v, k = se * se, y.shape[-1]
    mean = v.mean(-1, keepdims=True)
    star = np.maximum(mean, v + 6 / (k - 1) * (v.max(-1, keepdims=True) - v))
    return y * np.maximum(1 - (k - 2) / k * v / (star + _squares(y) / k - mean), 0)


def baranchik_r(s, p, a=2):
    shape = p / 2 - a + 1
    with np.errstate(invalid="ignore"):
        return shape / (p - 2) * special.gammainc(shape + 1, s / 2) / special.gammainc(shape, s / 2)


def strawderman(y, se, x):
    s, k = _squares(y / se), y.shape[-1]
    return y * (1 - 2 * (k - 2) * baranchik_r(s, k) / s)


def implied_variance(y, se, x):
    s, k = _squares(y)[..., 0], y.shape[-1]
    return s / (2 * (k - 2) * baranchik_r(s, k)) - 1


def compound_sign(y, se, x):
    v = se * se
    mean = np.clip(_least_squares(y, 1 / v, None)[0], -0.999, 0.999)
    return np.sign(y + v * np.arctanh(mean))


def heterogeneity(y, se, x):
    weights = 1 / (se * se)
    q = (weights * (y - _least_squares(y, weights, x)[0]) ** 2).sum(-1)
    return q, special.chdtrc(y.shape[-1] - 1 - (0 if x is None else x.shape[-1]), q)


@one_at_a_time
def robbins(counts, exposure, x):
    """The ratios of frequencies, made monotone by isotonic regression."""
    y = counts.astype(int)
    frequencies = np.bincount(y, minlength=y.max() + 2)
    seen = np.flatnonzero(frequencies)
    table = np.zeros(len(frequencies))
    ratios = (seen + 1) * frequencies[seen + 1] / frequencies[seen]
    table[seen] = optimize.isotonic_regression(ratios, weights=frequencies[seen]).x
    return table[y]


@one_at_a_time
def lindsey(y, se=None, x=None, degree=5, bins=60):
    """Efron's (2011) recipe: a Poisson regression of a histogram on a polynomial."""
    counts, edges = np.histogram(y, bins)
    scaled = lambda x: 2 * (x - edges[0]) / (edges[-1] - edges[0]) - 1
    basis = np.polynomial.legendre.legvander(scaled((edges[1:] + edges[:-1]) / 2), degree)[:, 1:]

    def loss(coef):
        logs = special.log_softmax(basis @ coef)
        return -counts @ logs / len(y), (np.exp(logs) - counts / len(y)) @ basis

    coef = optimize.minimize(loss, np.zeros(degree), jac=True).x
    return y + np.polynomial.Legendre([0, *coef], domain=edges[[0, -1]]).deriv()(y)


def good_toulmin(frequencies, other, x):
    terms = (-0.5) ** np.arange(1, frequencies.shape[-1] + 1, dtype=frequencies.dtype)
    return -frequencies @ terms, np.sqrt(frequencies @ terms**2)


def missing_mass(frequencies, other, x):
    return frequencies[..., 0] / (frequencies @ np.arange(1, frequencies.shape[-1] + 1, dtype="f4"))


def discoveries(y, se, x):
    mean, sd = reml(y, se, x)
    wrong = special.ndtr(-np.abs(mean) / sd)
    ordered = np.sort(wrong, axis=-1)
    allowed = np.cumsum(ordered, axis=-1) <= 0.05 * np.arange(1, y.shape[-1] + 1)
    return np.sign(mean) * (wrong <= np.where(allowed, ordered, -1).max(-1, keepdims=True))


DRAWS = 200


def _draws(y, se, x):
    """Independent draws, which leave out the error in the prior."""
    (mean, sd), rng = reml(y, se, x), np.random.default_rng(0)
    return (mean + sd * rng.standard_normal(y.shape, y.dtype) for _ in range(DRAWS))


def total(y, se, x):
    sums = np.array([draw.sum(-1) for draw in _draws(y, se, x)])
    return sums.mean(0), np.quantile(sums, [0.025, 0.975], axis=0)


def ranks(y, se, x):
    places = np.empty((DRAWS, *y.shape), np.int32)
    for row, draw in zip(places, _draws(y, se, x), strict=True):
        np.put_along_axis(row, np.argsort(draw), np.arange(1, y.shape[-1] + 1), -1)
    return places.mean(0), np.quantile(places, [0.025, 0.975], axis=0)
