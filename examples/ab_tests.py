"""A/B tests across many metrics: what ships, and what it gains. The data are simulated."""

import jax
import numpy as np
import pandas as pd

import jaxeb as eb

# A long table: the lift, in percent, of each experiment on each metric that it measured.
rng = np.random.default_rng(0)
typical_effect = {"revenue": 1.5, "signups": 3.0, "retention": 0.6, "searches": 2.0, "uploads": 4.0}
pairs = pd.MultiIndex.from_product([range(250), typical_effect], names=["experiment", "metric"])
df = pairs.to_frame(index=False).sample(frac=0.8, random_state=0)
scale = df["metric"].map(typical_effect)
df["truth"] = scale * rng.standard_t(4, len(df)) * (rng.random(len(df)) < 0.4)  # most do nothing
df["se"] = scale * rng.uniform(0.3, 1.0, len(df))
df["lift"] = df["truth"] + df["se"] * rng.normal(size=len(df))

# Each metric learns its own distribution of effects from its own history.
fit = eb.fit_groups(
    eb.Normal(df["lift"], se=df["se"]), eb.ScaleMixturePrior(mean=0.0), df["metric"]
)
df = df.assign(**fit.table(), call=eb.discoveries(fit, level=0.1))

# Ship what clearly helps some metric and clearly harms none.
calls = df.groupby("experiment")["call"]
df["ships"] = (calls.transform("max") > 0) & (calls.transform("min") >= 0)
wins = df[df["ships"] & (df["call"] > 0)]
print(f"{wins['experiment'].nunique()} of {df['experiment'].nunique()} experiments ship.")
columns = ["experiment", "metric", "lift", "estimate", "lower", "upper", "truth"]
print(wins.nlargest(5, "estimate")[columns].to_string(index=False, float_format="%.1f"))

# Adding up the winners' measured lifts overstates the gain, since luck helped to pick them.
gain = eb.total(fit, jax.random.key(0), weights=df["ships"])
report = df[df["ships"]].groupby("metric")[["lift", "truth"]].sum().reindex(fit.labels)
report = report.assign(estimate=gain.estimate, lower=gain.lower, upper=gain.upper)
print("\nTotal gain from what ships, in percentage points, with 95% intervals:")
print(report[columns[2:]].to_string(float_format="%.1f"))
