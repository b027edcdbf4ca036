"""Shrink 18 batting averages, and check the result against the rest of the season."""

import numpy as np

import jaxeb as eb

players = eb.datasets.baseball()
fit = eb.fit(eb.Normal(players["y"], se=players["se"]), eb.NormalPrior())
print(fit)


def batting_average(y):
    """Undo the arcsine transformation that gave every player a standard error of 1."""
    return (np.sin(y / np.sqrt(45)) + 1) / 2


print("\nError in predicting each player's later average (root mean square):")
for name, estimate in [("raw", players["y"]), ("shrunken", fit.mean)]:
    errors = batting_average(estimate) - players["later_average"]
    print(f"  {name:9}{np.sqrt(np.mean(errors**2)):.3f}")
