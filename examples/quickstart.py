"""Shrink 18 batting averages, and check the result against the rest of the season."""

import numpy as np

import jaxeb as eb

players = eb.datasets.baseball()
fit = eb.fit(eb.Binomial(players["hits"], trials=players["at_bats"]))
table, later = fit.table(), players["later_average"]

print("Player        First 45  Estimate    95% interval   Later")
for i, name in enumerate(players["player"]):
    raw, estimate, lower, upper = (table[x][i] for x in ("raw", "estimate", "lower", "upper"))
    print(f"{name:14}{raw:8.3f}{estimate:10.3f}{lower:7.3f} to {upper:.3f}{later[i]:8.3f}")

print("\nError in predicting each player's later average (root mean square):")
for column in ("raw", "estimate"):
    print(f"  {column:9}{np.sqrt(np.mean((table[column] - later) ** 2)):.3f}")
