"""Every size limit in the manual is enforced before anything large is allocated."""

import functools
import re
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxeb as eb

PAGE = Path(__file__).parent.parent / "docs" / "limits.md"
DATA = eb.Normal(np.arange(8.0), se=1.0)
MANY = eb.Normal(np.zeros(100_001), se=1.0)


def huge(*shape):
    """An array that takes no memory until it is copied."""
    return np.broadcast_to(1.0, shape)


def simulate(replicates):
    eb.evaluate(eb.james_stein, DATA, DATA.y, key=jax.random.key(0), replicates=replicates)


@functools.cache
def known():
    return eb.fit(DATA, eb.NormalPrior(mean=0.0, variance=1.0))


CALLS = [
    (500, lambda: eb.fit(DATA, eb.NormalPrior(), covariates=huge(8, 501))),
    (500, lambda: eb.fit(DATA, eb.NormalPrior(), covariates=huge(8, 10**7))),
    (500, lambda: eb.heterogeneity(DATA, covariates=huge(8, 10**7))),
    (32, lambda: eb.MultivariateNormal(huge(8, 33), cov=huge(33, 33))),
    (32, lambda: eb.MultivariateNormal(huge(8, 10**4), cov=huge(10**4, 10**4))),
    (32, lambda: eb.MultivariateNormal(huge(3, 10**7), cov=np.eye(3))),  # y is transposed
    (32, lambda: eb.MultivariateNormalPrior(cov=huge(33, 33))),
    (32, lambda: eb.MultivariateNormalPrior(cov=huge(10**4, 10**4))),
    (2000, lambda: eb.NonparametricPrior(size=2001)),
    (2000, lambda: eb.NonparametricPrior(size=10**8)),
    (2000, lambda: eb.NonparametricPrior(support=np.arange(2001))),
    (2000, lambda: eb.NonparametricPrior(support=huge(10**8))),
    (2000, lambda: eb.ScaleMixturePrior(size=10**8)),
    (2000, lambda: eb.ScaleMixturePrior(scales=huge(10**8))),
    (2000, lambda: eb.LogSplinePrior(size=10**8)),
    (2000, lambda: eb.LogSplinePrior(support=huge(10**8))),
    (50, lambda: eb.LogSplinePrior(basis_size=51)),
    (50, lambda: eb.LogSplinePrior(basis_size=10**8)),
    (32, lambda: eb.fit(DATA, scale_covariates=huge(8, 10**7))),
    (8, lambda: eb.fit(DATA, clusters=[np.arange(8)] * 9)),
    (100, lambda: eb.compare(DATA, {"default": None}, jax.random.key(0), folds=101)),
    (100, lambda: eb.linear_models(huge(2, 200), huge(200, 101))),
    (1000, lambda: eb.best(known(), jax.random.key(0), top=1001)),
    (10**8, lambda: eb.aggregate([1.0], [0], size=10**8 + 1)),
    (100_000, lambda: eb.sure(eb.james_stein, MANY)),
    (10**6, lambda: eb.ranks(known(), jax.random.key(0), draws=10**6 + 1)),
    (10**6, lambda: eb.total(known(), jax.random.key(0), draws=10**9)),
    (2**31 - 1, lambda: simulate(2**31)),
]


@pytest.mark.parametrize(("limit", "call"), CALLS)
def test_too_large_is_refused_without_allocating(limit, call):
    known()  # compiled outside the measurement
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=rf"(limit is|at most|to) ({limit}|{limit:,})\b"):
            call()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**24  # a copy of the larger inputs would take over 2**26


def test_the_manual_states_these_limits():
    stated = re.findall(r"^\|[^|]+\| ([\d,]+) \|", PAGE.read_text(), re.MULTILINE)
    assert {int(limit.replace(",", "")) for limit in stated} == {limit for limit, _ in CALLS}
