"""Estimates with standard errors."""

import csv
from importlib.resources import files

import numpy as np


def eight_schools() -> dict[str, np.ndarray]:
    """The effect of coaching on SAT scores in eight schools.

    From Rubin (1981), "Estimation in parallel randomized experiments", Journal of Educational
    Statistics 6, 377-401.

    Returns:
        Columns `school`, `y` (the estimated effect, in points) and `se`.
    """
    return {
        "school": np.array(list("ABCDEFGH")),
        "y": np.array([28.0, 8, -3, 7, -1, 1, 18, 12]),
        "se": np.array([15.0, 10, 16, 11, 9, 11, 10, 18]),
    }


def baseball() -> dict[str, np.ndarray]:
    """Eighteen batters' first 45 at-bats of 1970, and how they did afterwards.

    From Efron and Morris (1975), "Data analysis using Stein's estimator and its generalizations",
    Journal of the American Statistical Association 70, 311-319.

    Returns:
        Columns `player`, `hits`, `at_bats`, `later_average` (over the rest of the season), and
        `y` = √45 · arcsin(2 · hits/45 − 1), whose `se` is 1.
    """
    players = [
        ("Clemente", 18, 0.346), ("F. Robinson", 17, 0.298), ("F. Howard", 16, 0.276),
        ("Johnstone", 15, 0.222), ("Berry", 14, 0.273), ("Spencer", 14, 0.270),
        ("Kessinger", 13, 0.263), ("Alvarado", 12, 0.210), ("Santo", 11, 0.269),
        ("Swoboda", 11, 0.230), ("Unser", 10, 0.264), ("Williams", 10, 0.256),
        ("Scott", 10, 0.303), ("Petrocelli", 10, 0.264), ("E. Rodriguez", 10, 0.226),
        ("Campaneris", 9, 0.285), ("Munson", 8, 0.316), ("Alvis", 7, 0.200),
    ]  # fmt: skip
    player, hits, later_average = map(np.array, zip(*players, strict=True))
    return {
        "player": player,
        "hits": hits,
        "at_bats": np.full(len(hits), 45),
        "later_average": later_average,
        "y": np.sqrt(45) * np.arcsin(2 * hits / 45 - 1),
        "se": np.ones(len(hits)),
    }


def bcg() -> dict[str, np.ndarray]:
    """Thirteen trials of the BCG vaccine against tuberculosis.

    From Colditz et al. (1994), "Efficacy of BCG vaccine in the prevention of tuberculosis",
    JAMA 271, 698-702, as tabulated in the R package metadat (`dat.bcg`).

    Returns:
        Columns `trial`, `year`, `latitude` (absolute, in degrees), `y` (the log risk ratio of
        vaccinated to unvaccinated) and `se`. Then the counts behind them: `events` and `trials`
        for the vaccinated, and `control_events` and `control_trials`.
    """
    # Then come the vaccinated with and without tuberculosis, and the controls with and without.
    trials = [
        ("Aronson", 1948, 44, 4, 119, 11, 128),
        ("Ferguson & Simes", 1949, 55, 6, 300, 29, 274),
        ("Rosenthal et al", 1960, 42, 3, 228, 11, 209),
        ("Hart & Sutherland", 1977, 52, 62, 13536, 248, 12619),
        ("Frimodt-Moller et al", 1973, 13, 33, 5036, 47, 5761),
        ("Stein & Aronson", 1953, 44, 180, 1361, 372, 1079),
        ("Vandiviere et al", 1973, 19, 8, 2537, 10, 619),
        ("TPT Madras", 1980, 13, 505, 87886, 499, 87892),
        ("Coetzee & Berjak", 1968, 27, 29, 7470, 45, 7232),
        ("Rosenthal et al", 1961, 42, 17, 1699, 65, 1600),
        ("Comstock et al", 1974, 18, 186, 50448, 141, 27197),
        ("Comstock & Webster", 1969, 33, 5, 2493, 3, 2338),
        ("Comstock et al", 1976, 33, 27, 16886, 29, 17825),
    ]
    trial, year, latitude, a, b, c, d = map(np.array, zip(*trials, strict=True))
    return {
        "trial": trial,
        "year": year,
        "latitude": latitude,
        "y": np.log(a / (a + b)) - np.log(c / (c + d)),
        "se": np.sqrt(1 / a - 1 / (a + b) + 1 / c - 1 / (c + d)),
        "events": a,
        "trials": a + b,
        "control_events": c,
        "control_trials": c + d,
    }


def commuting_zones() -> dict[str, np.ndarray]:
    """How growing up in each of 595 US commuting zones changes a poor child's adult income.

    From Chetty and Hendren (2018), "The impacts of neighborhoods on intergenerational mobility
    II", Quarterly Journal of Economics 133, 1163-1228, as tabulated in the R package ebci (`cz`),
    under the MIT licence.

    Returns:
        Columns `zone`, `state`, `y` (the effect of one year there on the income rank, in
        percentiles), `se`, and `stayers` (the mean rank of children who never moved).
    """
    rows = list(
        csv.DictReader((files(__package__) / "commuting_zones.csv").read_text().splitlines())
    )
    kinds = {"zone": str, "state": str, "y": float, "se": float, "stayers": float}
    return {name: np.array([kind(row[name]) for row in rows]) for name, kind in kinds.items()}
