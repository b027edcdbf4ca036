"""Does the BCG vaccine prevent tuberculosis? The 3 earliest trials, then all 13. Real data."""

import numpy as np

import jaxeb as eb

trials = eb.datasets.bcg()  # `y` is each trial's log risk ratio


def risk_ratio(estimate, lower, upper):
    return f"{np.exp(estimate):.2f} (95% interval {np.exp(lower):.2f} to {np.exp(upper):.2f})"


def report(year, hyperprior=None):
    data = eb.Normal(trials["y"], se=trials["se"], where=trials["year"] <= year)
    print(f"The {data.observed.sum()} trials published by {year}")

    q, p_value, i2 = eb.heterogeneity(data)
    print(f"  Heterogeneity: Q = {q:.1f}, p = {p_value:.2g}, I² = {i2:.0%}")

    fit = eb.fit(data, eb.NormalPrior(), hyperprior=hyperprior)
    learned = fit.hyperparameters()
    tau, lower, upper = np.sqrt(learned["variance"])
    print(f"  Sd between trials, in log risk: {tau:.2f} (95% interval {lower:.2f} to {upper:.2f})")
    print(f"  Pooled risk ratio: {risk_ratio(*learned['mean'])}")

    new = fit.predict()  # one trial, not yet run
    lower, upper = new.interval()
    print(f"  Risk ratio in a new trial: {risk_ratio(new.mean[0], lower[0], upper[0])}")


# Three trials can't tell how far trials differ, so say it: likely by an sd under 1 in log risk.
report(1955, hyperprior=eb.half_normal(0.5))
report(1980)
