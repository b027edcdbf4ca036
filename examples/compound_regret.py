"""Robbins's compound decision problem: a rule's regret against an oracle falls as k grows.

The θ are fixed numbers, not draws. The oracle knows their empirical distribution G, but not which
unit has which value. Tweedie's rule sees only the data, and catches up with it.
"""

import numpy as np

import jaxeb as eb

LARGEST, REPLICATES = 1000, 20
sizes = np.array([10, 30, 100, 300, LARGEST])
theta = np.resize([0.0, 0.0, 0.0, 0.0, 3.0], LARGEST)
y = np.random.default_rng(0).normal(theta, 1.0, (len(sizes), REPLICATES, LARGEST))

# Masking all but the first k units runs every k in one call. They all have the same G.
used = np.arange(LARGEST) < sizes[:, None, None]
data = eb.Normal(y, se=1.0, where=used)
oracle = eb.fit(data, eb.NonparametricPrior.empirical(theta[:5])).mean


def risk(estimates):
    return np.mean(np.square(np.asarray(estimates) - theta), axis=(1, 2), where=used)


regrets = risk(eb.tweedie(data)) - risk(oracle)
print("    k  oracle's risk  regret of the raw y  regret of Tweedie's rule")
for k, best, raw, regret in zip(sizes, risk(oracle), risk(y), regrets, strict=True):
    print(f"{k:5}  {best:13.3f}  {raw - best:19.3f}  {regret:24.3f}")
