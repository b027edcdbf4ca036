"""Disease rates in 300 small areas, from their counts, their type and their deprivation.

A tenth of the areas sent no count, and get the prediction for areas like them. The data are
simulated, so the estimates can be checked against the true rates. Needs pandas.
"""

import numpy as np
import pandas as pd

import jaxeb as eb

rng = np.random.default_rng(0)
k = 300
areas = pd.DataFrame(
    {
        "type": pd.Categorical(rng.choice(["city", "rural", "town"], k)),
        "deprivation": rng.normal(size=k),
        "people": rng.lognormal(8, 1, k).round(),
    }
)
expected = 0.001 * areas["type"].map({"city": 1.0, "rural": 0.6, "town": 0.8}).astype(float)
true_rate = expected * 1.3 ** areas["deprivation"] * rng.gamma(10, 1 / 10, k)
areas["cases"] = pd.Series(rng.poisson(areas["people"] * true_rate)).mask(rng.random(k) < 0.1)

# The prior's mean is the intercept, so the first type needs no column.
covariates = pd.get_dummies(areas[["type", "deprivation"]], drop_first=True)
reported = areas["cases"].notna()
data = eb.Poisson(areas["cases"], exposure=areas["people"] / 1000, where=reported)
fit = eb.fit(data, eb.GammaPrior(), covariates=covariates)

print("Rate ratios, against a city and per unit of deprivation (the truth is 1.3, 0.6 and 0.8):")
ratios = np.exp(fit.hyperparameters()["coef"]).T
print(pd.DataFrame(ratios, covariates.columns, ["estimate", "lower", "upper"]).round(2))

areas = areas.assign(**fit.table(), truth=1000 * true_rate)
shown = ["type", "people", "cases", "raw", "estimate", "lower", "upper", "truth"]
print("\nThe highest raw rates per 1,000 are mostly noise from small areas:")
print(areas.nlargest(3, "raw")[shown].round(2))
print("\nAreas that sent no count:")
print(areas[~reported].head(3)[shown].round(2))

covered = areas["truth"].between(areas["lower"], areas["upper"])
print(f"\nCovered by the 95% intervals, with a count: {covered[reported].mean():.2f}")
print(f"Covered by the 95% intervals, without: {covered[~reported].mean():.2f}")
for column in ("raw", "estimate"):
    errors = (areas[column] - areas["truth"])[reported]
    print(f"Root mean square error, {column}: {np.sqrt(np.mean(errors**2)):.2f}")
