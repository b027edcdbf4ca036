"""The multivariate normal model, against dense linear algebra in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxeb as eb

N, K, D = 600, 10, 2
inv = np.linalg.inv


def simulate(seed, loading, n=N):
    rng = np.random.default_rng(seed)
    roots = rng.normal(size=(K, D, 2 * D)) * np.geomspace(0.25, 1, K)[:, None, None]
    theta = 1 + rng.normal(size=(n, K, D)) @ np.transpose(loading)
    y = theta + (roots @ rng.normal(size=(n, K, 2 * D, 1)))[..., 0]
    return theta, y.astype("float32"), (roots @ roots.mT).astype("float32")


def fit(y, cov, where=True, prior=None, **options):
    data = eb.MultivariateNormal(y, cov=cov, where=where)
    return eb.fit(data, prior or eb.MultivariateNormalPrior(), **options)


def dense(y, cov, gamma, mean=None):
    """The mean and its covariance, the posteriors, the weights on the prior, the log likelihood."""
    y, cov, gamma = (np.asarray(x, float) for x in (y, cov, gamma))
    weights, error = inv(cov + gamma), np.zeros_like(gamma)
    if mean is None:
        error = inv(weights.sum(axis=0))
        mean = error @ np.einsum("iab,ib->a", weights, y)
    b, e = cov @ weights, y - mean
    squares = np.einsum("ia,iab,ib->", e, weights, e)
    return {
        "centre": mean,
        "error": error,
        "mean": mean + np.einsum("iab,ib->ia", gamma @ weights, e),
        "cov": gamma @ weights @ cov + b @ error @ b.mT,
        "b": b,
        "e": e,
        "log": (np.linalg.slogdet(weights / (2 * np.pi))[1].sum() - squares) / 2,
    }


def objective(method, y, cov, gamma):
    parts = dense(y, cov, gamma)
    restriction = np.linalg.slogdet(parts["error"])[1] / 2
    adjustment = (D + 1) / 2 * np.linalg.slogdet(gamma)[1] if method == "adm" else 0
    return parts["log"] + restriction + adjustment


_, Y, COV = simulate(0, [[1, 0], [0.8, 0.6]])
FEW = Y[:6]


@pytest.fixture(scope="module")
def single():
    return jax.tree.map(lambda x: x[0], fit(Y, COV))


def test_a_given_prior_gives_the_textbook_posterior():
    gammas = np.array([[[2, 1], [1, 3]], [[1, 2], [2, 4]], [[0, 0], [0, 1]], np.zeros((2, 2))])
    gammas = np.concatenate([gammas, 1e8 * gammas[:1], 1e-8 * gammas[:1]])
    result = fit(FEW, COV, prior=eb.MultivariateNormalPrior(mean=[1, -1], cov=gammas))
    cov, log_marginal = result.cov, result.log_marginal
    for i, gamma in enumerate(gammas):
        exact = dense(FEW[i], COV, gamma, mean=np.array([1, -1]))
        assert_allclose(result.mean[i], exact["mean"], rtol=1e-5, atol=2e-6)
        assert_allclose(cov[i], exact["cov"], rtol=2e-5, atol=2e-6 * exact["cov"].max())
        assert_allclose(log_marginal[i], exact["log"], rtol=1e-5)
    assert_array_equal(result.sd[2, :, 0], 0)
    assert_array_equal(result.mean[2, :, 0], 1)


def test_a_singular_prior_has_derivatives_in_every_direction():
    gamma, direction = np.ones((2, 2)), np.array([[1, 0], [0, 2.0]])
    cov = lambda g: fit(Y[0], COV, prior=eb.MultivariateNormalPrior(cov=g)).cov
    _, found = jax.jit(lambda g: jax.jvp(cov, (g,), (direction,)))(gamma)
    ahead, behind = (dense(Y[0], COV, gamma + h * direction)["cov"] for h in (1e-6, -1e-6))
    assert_allclose(found, (ahead - behind) / 2e-6, rtol=1e-3, atol=1e-5)


def test_reml_is_a_maximum_over_all_covariances():
    y = FEW * np.array([[1, 1], [3, 3], [0.05, 0.05], [3, 0.05], [300, 1], [1, 2]])[:, None]
    result, rng = fit(y, COV, method="reml"), np.random.default_rng(1)
    assert_array_equal(result.status[1:4], [eb.Status.OK, eb.Status.BOUNDARY, eb.Status.BOUNDARY])
    assert_array_equal(result.prior.cov[2], 0)
    for i, gamma in enumerate(np.asarray(result.prior.cov, float)):
        values, vectors = np.linalg.eigh(gamma)
        root = vectors * np.sqrt(np.maximum(values, 0))
        nearby = root + 0.01 * np.sqrt(np.diag(gamma) + 1)[:, None] * rng.normal(size=(60, D, D))
        best = objective("reml", y[i], COV, gamma)
        assert max(objective("reml", y[i], COV, x @ x.T) for x in nearby) < best
        exact = dense(y[i], COV, gamma)
        assert_allclose(result.mean[i], exact["mean"], rtol=1e-4, atol=1e-4)
        assert_allclose(result.sd[i] ** 2, np.einsum("iaa->ia", exact["cov"]), rtol=1e-4)


def test_many_coordinates_reach_a_singular_maximum():
    """At a maximum over semidefinite Γ, the slope is negative semidefinite, and 0 along Γ."""
    rng, k, d = np.random.default_rng(4), 250, 22
    roots = rng.normal(size=(k, d, 2 * d)) * np.geomspace(0.05, 0.4, k)[:, None, None]
    theta = rng.normal(size=(k, 8)) @ rng.normal(size=(8, d))
    y, cov = theta + (roots @ rng.normal(size=(k, 2 * d, 1)))[..., 0], roots @ roots.mT
    result = fit(y, cov, method="reml")
    assert result.status == eb.Status.BOUNDARY
    gamma = np.asarray(result.prior.cov, float)
    exact, weights = dense(y, cov, gamma), inv(cov + gamma)
    pulls = np.einsum("iab,ib->ia", weights, exact["e"])
    slope = pulls.T @ pulls + np.sum(weights @ exact["error"] @ weights - weights, axis=0)
    white = inv(np.linalg.cholesky(weights.sum(axis=0)))
    assert np.linalg.eigvalsh(white @ slope @ white.T).max() < 1e-3
    assert_allclose(white @ slope @ gamma @ inv(white) / k, 0, atol=1e-4)
    assert_allclose(result.mean, exact["mean"], atol=1e-3)


def test_a_singular_estimate_can_turn_beside_one_precise_unit():
    theta, y, cov = simulate(3, [[1, 0], [-1, 0]], n=60)
    y[:, 0], cov[0] = theta[:, 0], 1e-5 * cov[0]
    for datasets in y.reshape(-1, *FEW.shape):
        assert np.all(fit(datasets, cov, method="reml").status <= eb.Status.BOUNDARY)


def test_the_default_adds_the_error_of_the_covariance_by_the_delta_method(single):
    gamma, h = np.asarray(single.prior.cov, float), 1e-3
    moves = h * np.array([[[1, 0], [0, 0]], [[0, 1], [1, 0]], [[0, 0], [0, 1]]])
    f = lambda move: objective("adm", Y[0], COV, gamma + move)
    assert_allclose([(f(a) - f(-a)) / (2 * h) for a in moves], 0, atol=1e-4)
    bends = [[f(a - b) + f(b - a) - f(a + b) - f(-a - b) for a in moves] for b in moves]
    exact = dense(Y[0], COV, gamma)
    mean = lambda move: dense(Y[0], COV, gamma + move, exact["centre"])["mean"]
    slopes = np.stack([mean(a) - mean(-a) for a in moves], axis=-1)
    assert_allclose(single.mean, exact["mean"], atol=1e-5)
    assert_allclose(single.cov, exact["cov"] + slopes @ inv(bends) @ slopes.mT, rtol=1e-3)


def test_summaries_describe_each_coordinate(single):
    marginal = stats.norm(single.mean, np.sqrt(np.einsum("iaa->ia", single.cov)))
    assert_allclose(single.sd, marginal.std(), rtol=1e-5)
    assert_allclose(single.interval(), marginal.interval(0.95), atol=1e-5)
    assert_allclose(single.sf([0.0, 4.0]), marginal.sf([0, 4]), rtol=1e-3, atol=1e-30)
    exact = dense(Y[0], COV, single.prior.cov)
    assert_allclose(single.shrinkage, np.einsum("iaa->ia", exact["b"]), atol=1e-5)
    assert_allclose(single.table()["lower_1"], single.interval()[0][:, 1])
    assert "\n4, 1 " in str(single)

    unseen = single.predict()
    assert_allclose(unseen.mean[0], exact["centre"], rtol=1e-5)
    assert_allclose(unseen.sd[0] ** 2, np.diag(single.prior.cov + exact["error"]), rtol=1e-5)


def test_draws_are_joint(single):
    n = 40_000
    draws = np.asarray(single.sample(jax.random.key(0), n)) - single.mean
    scale = single.sd[:, :, None] * single.sd[:, None]
    assert_allclose(draws.mean(axis=0) / single.sd, 0, atol=0.02)
    assert_allclose(
        np.einsum("nia,nib->iab", draws, draws) / n / scale, single.cov / scale, atol=0.03
    )
    # The units share the error in the mean, so their total varies more than their own sds say.
    assert np.all(draws.sum(axis=1).var(axis=0) > 1.1 * np.sum(single.sd**2, axis=0))


def test_hyperparameters_have_the_scalar_model_s_limits_for_variances(single):
    found = single.hyperparameters()
    estimate, lower, upper = found["cov"]
    assert_allclose(estimate, single.prior.cov)
    assert lower[0, 1] == lower[1, 0] < estimate[0, 1] < upper[0, 1]
    for j in range(D):
        weights = 1 / (COV[:, j, j] + np.array([[lower[j, j]], [upper[j, j]]]))
        centres = weights @ Y[0, :, j] / weights.sum(axis=1)
        q = np.sum(weights * (Y[0, :, j] - centres[:, None]) ** 2, axis=1)
        high, low = stats.chi2.ppf([0.975, 0.025], K - 1)
        assert_allclose(q, [high if lower[j, j] > 0 else min(q[0], high), low], rtol=1e-3)
    exact = dense(Y[0], COV, estimate)
    wald = stats.norm.interval(0.95, exact["centre"], np.sqrt(np.diag(exact["error"])))
    assert_allclose(found["mean"][1:], wald, atol=1e-5)


def test_one_coordinate_under_ml_is_the_scalar_model():
    y, variances = FEW[..., 0] * np.geomspace(0.1, 30, 6)[:, None], COV[:, 0, 0]
    vector = fit(y[..., None], variances[:, None, None], method="ml")
    scalar = eb.fit(eb.Normal(y, se=variances**0.5), eb.NormalPrior(), method="ml")
    assert_allclose(vector.mean[..., 0], scalar.mean, rtol=1e-5, atol=1e-5)
    assert_allclose(vector.sd[..., 0], scalar.sd, rtol=1e-4)
    assert_array_equal(vector.status, scalar.status)


@pytest.mark.parametrize("loading", [0, 0.4, 1, 10, [[1, 0], [1, 0]], [[3e3, 0], [3e3, 0.5]]])
def test_default_intervals_cover_on_ten_units(loading):
    theta, y, cov = simulate(2, loading * np.eye(D) if np.isscalar(loading) else loading)
    result = fit(y, cov)
    assert_array_equal(result.status, eb.Status.OK)
    covered = np.abs(result.mean - theta) < 1.96 * result.sd
    # The standard errors are 0.002 and 0.009.
    assert covered.mean() > 0.944
    assert covered.mean(axis=0).min() > 0.92


def test_any_linear_change_of_coordinates_carries_through_in_float32():
    plain = fit(Y, COV)
    for change in ([[1e-12, 0], [0, 1e12]], [[1, 1], [1, 1.2]]):
        change = np.array(change)
        moved = fit(Y @ change.T, change @ COV @ change.T)
        assert np.max(np.abs(moved.mean - np.asarray(plain.mean) @ change.T) / moved.sd) < 2e-3


def test_masks_and_too_few_units():
    where = np.arange(K) < np.arange(N)[:, None] % (K + 1)
    result = fit(np.where(where[..., None], Y, np.nan), COV, where)
    assert_array_equal(result.status[:K], [eb.Status.TOO_FEW_UNITS] * (D + 3) + [0] * (K - D - 3))
    assert_array_equal(result.mean[4, :4], Y[4, :4])
    assert_allclose(result.sd[4, :4] ** 2, np.einsum("iaa->ia", COV[:4]), rtol=1e-6)
    assert_allclose(result.mean[4, 4:], np.tile(Y[4, :4].mean(axis=0), (6, 1)), rtol=1e-5)
    assert_array_equal(result.sd[4, 4:], np.inf)
    assert_allclose(
        result.mean[7, :7], dense(Y[7, :7], COV[:7], result.prior.cov[7])["mean"], atol=1e-5
    )

    silent = np.where(where[..., None, None], COV, np.diag([np.inf] * D))
    assert_array_equal(fit(Y, silent).mean, result.mean)


def test_another_optimizer_finds_the_same_peak(single):
    assert_allclose(fit(Y[0], COV, optimizer=optax.adam(0.05)).mean, single.mean, atol=1e-3)


def test_a_prior_and_its_data_can_be_simulated():
    prior = eb.MultivariateNormalPrior(mean=[1, 2], cov=[[1, 2], [2, 4]])
    design = eb.MultivariateNormal(np.zeros((20_000, D)), cov=[[1, -0.5], [-0.5, 1]])
    draw = lambda a, b: (theta := prior.sample(a, design.shape), design.sample(b, theta))
    theta, y = jax.jit(draw)(*jax.random.split(jax.random.key(0)))
    assert_allclose(theta[:, 1], 2 * theta[:, 0], atol=1e-5)
    assert_allclose(np.cov(y.T), [[2, 1.5], [1.5, 5]], rtol=0.05)


def with_matrix(matrix):
    return np.where(np.arange(K)[:, None, None] == 3, matrix, COV)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit(Y[0, 0], COV[0]), "row per unit"),
        (lambda: fit(Y[0], 1.0), r"must end in \(2, 2\)"),
        (lambda: fit(np.zeros((2, 33)), np.eye(33)), "the limit is 32"),
        (lambda: fit(Y[0], with_matrix(np.ones((2, 2)))), r"`cov\[3, .*positive definite"),
        (lambda: fit(Y[0], with_matrix([[1, 0], [0.5, 1]])), r"`cov\[3, 0, 1\]`.*symmetric"),
        (lambda: fit(Y[0], with_matrix([[1, 0], [0, np.inf]])), "missing out with `where=`"),
        (lambda: fit(Y[0] + 1e6, COV), "x64"),
        (lambda: eb.MultivariateNormalPrior(cov=[[1, 2], [2, 1]]), "semidefinite"),
        (lambda: eb.MultivariateNormalPrior(cov=[[0, 1e-9], [1e-9, 1]]), "semidefinite"),
        (lambda: eb.MultivariateNormalPrior(cov=1.0), "must end in"),
        (lambda: fit(Y[0], COV, prior=eb.MultivariateNormalPrior(mean=[0, 0, 0])), "coordinate"),
        (lambda: fit(Y[0], COV, covariates=np.arange(K)), "are for scalar θ"),
        (lambda: fit(Y[0], COV, hyperprior=jnp.negative), "scalar spread"),
        (lambda: fit(Y[0], COV, prior=eb.NormalPrior()), "for Normal"),
        (lambda: fit(Y, COV).predict(offset=1.0), "for scalar θ"),
        (lambda: fit(Y, COV).predict(eb.MultivariateNormal(Y[..., :1], cov=[[1]])), "1 coord"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_missing_coordinate_does_not_count_towards_its_limits():
    y = np.random.default_rng(0).normal(0, 1.2, (60, 2))
    variances = np.where((np.arange(60)[:, None] < 40) & [False, True], 1e8, 0.3)
    data = eb.MultivariateNormal(y, cov=variances[..., None] * np.eye(2))
    _, lower, upper = eb.fit(data, eb.MultivariateNormalPrior()).hyperparameters()["cov"]
    right = 19 * y[40:, 1].var(ddof=1) / stats.chi2.ppf([0.975, 0.025], 19) - 0.3
    assert_allclose([lower[1, 1], upper[1, 1]], right, rtol=1e-3)
