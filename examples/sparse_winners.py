"""When most effects are 0, a normal prior over-shrinks the winners. A scale mixture does not."""

import numpy as np

import jaxeb as eb

rng = np.random.default_rng(0)
k = 10_000
lift = np.where(rng.random(k) < 0.9, 0.0, rng.normal(0, 3, k))
data = eb.Normal(rng.normal(lift), se=1.0)
winners = np.argsort(data.y)[-100:]

print(f"The top 100: true lift {lift[winners].mean():.2f}, raw {data.y[winners].mean():.2f}")
for prior in (eb.NormalPrior(), eb.ScaleMixturePrior()):
    fit = eb.fit(data, prior)
    lower, upper = fit.interval()
    covered = np.mean(((lower <= lift) & (lift <= upper))[winners])
    estimate = fit.mean[winners].mean()
    print(f"{type(prior).__name__}: {estimate:.2f}, and the 95% intervals cover {covered:.0%}")
