"""Stein's rule, its relatives, and Baranchik's integral."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose, assert_array_equal
from oracles import reference

import jaxeb as eb

CLOSED_FORMS = (eb.james_stein, eb.hudson_berger, eb.morris_minimax)
RULES = (*CLOSED_FORMS, eb.strawderman)
REFERENCE = reference("baranchik")

rng = np.random.default_rng(0)
SE = 10 ** rng.uniform(-0.5, 0.5, (16, 10))
Y = SE * rng.normal(size=SE.shape) * np.geomspace(0.3, 10, 16)[:, None]
ALL = np.ones(Y.shape, bool)


def data(y=Y, se=SE, where=ALL):
    return eb.Normal(y, se=se, where=where)


def by_the_book(rule, y, v, estimated):
    """Morris's (7), (8) and (10), for one dataset. Returns the target and the shrinkage."""
    power = {eb.james_stein: 1, eb.hudson_berger: 2, eb.morris_minimax: 0}[rule]
    target = np.average(y, weights=v**-power) if estimated else 0
    k, squares = len(y) - estimated, (y - target) ** 2
    if rule is eb.james_stein:
        return target, (k - 2) / np.sum(squares / v)
    if rule is eb.hudson_berger:
        return target, (k - 2) / (v * np.sum(squares / v**2))
    star = np.maximum(v.mean(), v + 6 / (k - 1) * (v.max() - v))
    return target, (k - 2) / k * v / (star + squares.sum() / k - v.mean())


@pytest.mark.parametrize("rule", CLOSED_FORMS)
@pytest.mark.parametrize(("target", "positive_part"), [(0.0, True), (None, False)])
def test_closed_forms_match_their_formulas_under_masks(rule, target, positive_part):
    where = np.arange(10) >= np.arange(16)[:, None] % 7
    found = rule(
        data(np.where(where, Y, np.nan), where=where), target=target, positive_part=positive_part
    )
    capped = 0
    for row, y, se, used in zip(found, Y, SE, where, strict=True):
        centre, share = by_the_book(rule, y[used], se[used] ** 2, target is None)
        capped += np.any(share > 1)
        share = np.minimum(share, 1) if positive_part else share
        assert_allclose(row[used], y[used] - share * (y[used] - centre), rtol=2e-5, atol=2e-6)
        assert_allclose(row[~used], centre, atol=2e-6)
    assert capped, "no dataset reached the positive part"


@pytest.mark.parametrize("options", [{}, {"target": None, "positive_part": False}])
def test_equal_variances_make_the_closed_forms_agree(options):
    stein, *others = (rule(data(se=1.7), **options) for rule in CLOSED_FORMS)
    for other in others:
        assert_allclose(other, stein, rtol=1e-5, atol=1e-5)


def test_baranchik_contains_stein_and_strawderman():
    stein = eb.james_stein(data(), target=None, positive_part=False)
    assert_allclose(eb.baranchik(data(), lambda s: 0.5, target=None), stein, rtol=1e-5, atol=1e-6)
    with_r = eb.baranchik(data(), lambda s: eb.baranchik_r(s, 10, 0.5))
    assert_allclose(with_r, eb.strawderman(data(), a=0.5), rtol=1e-5)


def test_a_parameter_of_r_has_a_gradient():
    rule = lambda c: eb.baranchik(data(), Partial(lambda c, s: c, c))
    s = np.sum((Y / SE) ** 2, axis=1, keepdims=True)
    assert_allclose(jax.jacfwd(rule)(0.3), -16 / s * Y, rtol=1e-5)


@pytest.mark.parametrize("a", [2.0, 0.5])
def test_strawderman_is_the_hierarchical_fit(a):
    equal = data(se=1.5)
    # h(γ) as a density in the variance, which is γ² se².
    hyperprior = None if a == 2 else lambda v: (a - 2) * jnp.log1p(v / 1.5**2)
    fit = eb.fit(equal, eb.NormalPrior(mean=0.0), hyperprior=hyperprior)
    assert_allclose(eb.strawderman(equal, a=a), fit.mean, rtol=3e-5, atol=1e-6)
    variance = eb.implied_variance(equal, a=a)[:, None]
    assert_allclose(Y * variance / (variance + 1.5**2), fit.mean, rtol=3e-5, atol=1e-6)


@pytest.mark.parametrize("rule", RULES)
def test_rules_do_not_depend_on_the_units_or_the_origin(rule):
    for scale in (1e-25, 1e25):
        assert_allclose(
            rule(data(Y * scale, SE * scale)) / scale, rule(data()), rtol=1e-4, atol=1e-5
        )
    assert_allclose(rule(data(Y + 3), target=3.0) - 3, rule(data()), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("rule", RULES)
def test_too_few_units_keep_their_raw_estimates(rule):
    where = np.arange(10) < np.arange(16)[:, None] % 3
    assert_array_equal(rule(data(where=where)), np.where(where, Y, 0).astype("float32"))


def test_constant_data_give_the_target_and_finite_gradients():
    def estimates(y, se):
        data = eb.Normal(y, se=se)
        return jnp.stack(
            [
                *(rule(data, target=0.3) for rule in RULES),
                *(rule(data, target=None, positive_part=False) for rule in CLOSED_FORMS),
                eb.baranchik(data, jnp.sqrt, target=0.3),
            ]
        )

    y = np.full(10, 0.3, "float32")
    total = lambda *inputs: (jnp.sum(values := estimates(*inputs)), values)
    gradients, values = jax.jit(jax.grad(total, (0, 1), has_aux=True))(y, SE[0])
    assert_array_equal(values, np.broadcast_to(y, values.shape))
    assert np.isfinite(gradients).all()


def test_morris_s_claims_about_risk():
    """Under a prior, only (10) protects a precise unit. At a fixed θ, only (8) beats y in total."""
    noise, theta = np.random.default_rng(1).normal(size=(2, 6000, 10))

    def errors(theta, variances):
        data = eb.Normal(theta + noise * variances**0.5, se=variances**0.5)
        return [np.mean((rule(data) - theta) ** 2, axis=0) for rule in CLOSED_FORMS]

    stein, berger, morris = errors(theta, np.r_[0.1, np.ones(9)])
    assert morris[0] < 0.1 < stein[0] < berger[0]
    stein, berger, morris = errors(np.r_[np.zeros(9), 30], np.r_[np.ones(9), 100])
    assert berger.sum() < 109 < min(stein.sum(), morris.sum())


def test_r_and_its_derivatives_match_mpmath(dtype):
    rows = np.array(REFERENCE["rows"]).T
    (s, p, a), (r, by_s, by_a) = rows[:3].astype(dtype), rows[3:]
    tolerance = {"float32": 1e-5, "float64": 1e-11}[dtype]
    found = eb.baranchik_r(s, p, a)
    assert found.dtype == dtype
    assert_allclose(found, r, rtol=tolerance)
    slopes = jax.grad(lambda s, a: eb.baranchik_r(s, p, a).sum(), (0, 1))(s, a)
    r_over_s = np.divide(r, s, out=by_s.copy(), where=s > 0)
    assert np.all(np.abs(slopes[0] - by_s) <= 100 * tolerance * r_over_s)
    assert np.all(np.abs(slopes[1] - by_a) <= 100 * tolerance * (r + np.abs(by_a)))


def test_r_is_accurate_through_its_bend(dtype):
    """The reference has few points where r turns from s/(2p) to its limit."""
    rng, n = np.random.default_rng(2), len(REFERENCE["rows"])
    p = np.round(10 ** rng.uniform(0.5, 5, n))
    a = np.where(rng.random(n) < 0.2, 0.99 + p / 2, rng.uniform(-5, 2.4, n)).astype("float32")
    shape = 1 + p / 2 - a
    s = np.abs(2 * shape + 2 * rng.uniform(-4, 8, n) * np.sqrt(shape + 2)).astype("float32")
    with mpmath.workdps(30):
        kummer = [
            mpmath.hyp1f1(1, c + 1, float(x) / 2, maxterms=10**5)
            for c, x in zip(shape, s, strict=True)
        ]
        exact = shape / (p - 2) * [float(1 - 1 / m) for m in kummer]
    found = eb.baranchik_r(*(x.astype(dtype) for x in (s, p, a)))
    assert_allclose(found, exact, rtol={"float32": 2e-6, "float64": 1e-12}[dtype])


def test_r_has_its_limits_and_their_second_derivatives():
    curvature = jax.vmap(jax.hessian(lambda s: eb.baranchik_r(s, 5)))(jnp.array([0, 1e30, jnp.inf]))
    # Near 0, r = s(E v − s Var v/2)/6, where v is Beta(3/2, 1).
    assert_allclose(curvature, [-1.5 / (2.5**2 * 3.5) / 6, 0, 0], rtol=1e-4, atol=1e-30)
    assert eb.baranchik_r(np.inf, 5) == 0.5


def test_properties_follow_the_theorem():
    cases = {
        (5, 2.0): (True, True, True, False),
        (5, 0.5): (True, True, True, True),
        (4, 0.5): (True, False, True, True),
        (3, 1.2): (True, False, False, False),
        (5, 3.0): (True, True, False, False),
        (5, 3.5): (False, False, False, False),
        (2, 1.9): (True, False, False, False),
    }
    found = eb.strawderman_properties(*np.array(list(cases)).T)
    assert_array_equal(np.transpose(found), list(cases.values()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: eb.james_stein(Y), "`data` must be"),
        (lambda: eb.james_stein(eb.Normal(Y[0, :, None], se=1)), "one unit per dataset"),
        (lambda: eb.james_stein(data(), target=np.nan), "`target` is nan"),
        (lambda: eb.james_stein(data(), target=np.zeros(16)), r"target\[..., None\]"),
        (lambda: eb.baranchik(data(), 0.5), "`r` must be a function"),
        (lambda: eb.baranchik(data(), lambda s: jnp.ones(2)), "must return a scalar"),
        (lambda: eb.strawderman(data(), a=6), r"`a\[0\]` is 6.*does not exist"),
        (lambda: eb.strawderman(data(), a=5.7, target=None), "does not exist"),
        (lambda: eb.implied_variance(data()), r"`se\[0, 0\]`.*same for all"),
        (lambda: eb.baranchik_r([1, -1], 5), r"`s\[1\]` is -1"),
        (lambda: eb.baranchik_r(1, 2), "`p` is 2"),
        (lambda: eb.baranchik_r(1, 5, 3.5), "does not exist"),
        (lambda: eb.baranchik_r([1, 2], [3, 4, 5]), "broadcast together"),
        (lambda: eb.strawderman_properties(0, 2), "`p` is 0"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_impossible_exponent_spoils_only_its_own_dataset():
    a = np.where(np.arange(16) == 1, 6.0, 2.0)
    found = jax.jit(lambda a: eb.strawderman(data(), a=a))(a)
    assert np.isnan(found[1]).all()
    assert_allclose(found[2:], eb.strawderman(data())[2:], rtol=1e-5)
