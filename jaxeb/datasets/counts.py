"""Counts and proportions."""

from importlib.resources import files

import numpy as np


def pumps() -> dict[str, np.ndarray]:
    """Failures of ten pumps at a nuclear plant.

    From Gaver and O'Muircheartaigh (1987), "Robust empirical Bayes analyses of event rates",
    Technometrics 29, 1-15.

    Returns:
        Columns `failures` and `hours` (thousands of hours in operation).
    """
    return {
        "failures": np.array([5, 1, 5, 14, 3, 19, 1, 1, 4, 22]),
        "hours": np.array([94.32, 15.72, 62.88, 125.76, 5.24, 31.44, 1.048, 1.048, 2.096, 10.48]),
    }


def lymph_nodes() -> dict[str, np.ndarray]:
    """Lymph nodes removed from 844 cancer patients, and how many were malignant.

    From Efron (2016), "Empirical Bayes deconvolution estimates", Biometrika 103, 1-20, as
    tabulated in the R package deconvolveR (`surg`).

    Returns:
        Columns `positive` and `removed`.
    """
    lines = (files(__package__) / "lymph_nodes.csv").read_text().splitlines()
    positive, removed = np.loadtxt(lines[1:], int, delimiter=",", unpack=True)
    return {"positive": positive, "removed": removed}
