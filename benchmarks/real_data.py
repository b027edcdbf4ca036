"""Estimates on real data, scored on what was held out, beside the raw ones and the peers'.

    python benchmarks/run.py real_data [FOLDER]

The commuting zones come with jaxeb. The other studies read these files from FOLDER:

- melanoma.csv: `nation`, `region`, `expected`, `uvb` from `Mmmec` in the R package mlmRev, with its
  deaths split at random into `train` and `test`.
- headline_tests.csv.gz: `test`, `clicks`, `impressions` from the Upworthy Research Archive.
- airway_null.csv.gz, airway_two_pairs.csv.gz: limma-voom's `estimate`, `unscaled_se` and `s2` on 2
  degrees of freedom, for the Bioconductor package airway. The first contrast has no real effect.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from r_bridge import evaluate
from scipy import special, stats

import jaxeb as eb

SPLITS = 3000


def show(title, scores, form=".2f"):
    print(f"\n| {title} | |\n|---|---|")
    for name, score in scores.items():
        print(f"| {name} | {score:{form}} |", flush=True)


def commuting_zones():
    """Adding and subtracting one noise splits each estimate into two independent ones."""
    zones = eb.datasets.commuting_zones()
    noise = zones["se"] * np.random.default_rng(0).normal(size=(SPLITS, len(zones["y"])))
    y, se, held_out = zones["y"] + noise / 3, zones["se"] * (10 / 9) ** 0.5, zones["y"] - 3 * noise
    data = eb.Normal(y, se=se)
    estimates = {
        "raw estimates": y,
        "NormalPrior": eb.fit(data, eb.NormalPrior()).mean,
        "NormalPrior, precision_trend=True": eb.fit(
            data, eb.NormalPrior(), precision_trend=True
        ).mean,
        "the default": eb.fit(data).mean,
    }
    one = 'get_pm(ash(y, se, "normal", mode = "estimate"))'
    job = f"apply(matrix(y, length(se)), 2, function(y) {one})"
    top = lambda x: np.take_along_axis(held_out[: len(x)], np.argsort(-x)[:, :60], -1).mean()
    if found := evaluate("ashr", "", [job], y=y[:40], se=se):
        estimates["ashr, on 40 of the splits"] = found[0].reshape(40, -1)
    scores = {"a random pick": held_out.mean()} | {
        name: top(np.asarray(x)) for name, x in estimates.items()
    }
    show("Commuting zones: held-out mean effect of the top 60", scores)


def airway(folder):
    for name in ("null", "two_pairs"):
        genes = pd.read_csv(folder / f"airway_{name}.csv.gz")
        test = eb.moderated_t(
            genes["estimate"],
            eb.SampleVariance(genes["s2"], df=2),
            unscaled_se=genes["unscaled_se"],
        )
        y, se, calls = test.data.y, test.data.se, lambda fit: np.count_nonzero(eb.discoveries(fit))
        scores = {
            "moderated t, as in limma": np.sum(stats.false_discovery_control(test.p_value) < 0.05),
            "Normal data, ScaleMixturePrior": calls(
                eb.fit(eb.Normal(y, se=se), eb.ScaleMixturePrior())
            ),
            "StudentT data, ScaleMixturePrior": calls(eb.fit(test.data, eb.ScaleMixturePrior())),
            "StudentT data, the default": calls(eb.fit(test.data)),
        }
        job = "sum(get_svalue(ash(y, se, df = df)) < 0.05)"
        if found := evaluate("ashr", "", [job], y=y, se=se, df=test.df[0]):
            scores["ashr with df"] = found[0][0]
        show(f"Airway, {name}: genes called at a level of 0.05", scores, ",.0f")


def melanoma(folder):
    table = pd.read_csv(folder / "melanoma.csv")
    data, exposure = (
        eb.Poisson(table["train"], exposure=table["expected"] / 2),
        table["expected"] / 2,
    )
    terms = {"covariates": table["uvb"], "clusters": [table["nation"], table["region"]]}
    rates = {
        "raw rates, with ½ added": (table["train"] + 0.5) / exposure,
        "GammaPrior, no clusters": eb.fit(data, eb.GammaPrior(), covariates=table["uvb"]).mean,
        "NormalPrior, with clusters": eb.fit(data, eb.NormalPrior(), **terms).mean,
        "the default, with clusters": eb.fit(data, **terms).mean,
    }
    model = "y ~ x + offset(log(e)) + (1 | a) + (1 | b) + (1 | unit)"
    columns = {"a": table["nation"].factorize()[0], "b": table["region"], "unit": table.index}
    job = f"fitted(glmer({model}, family = poisson)) / e"
    if found := evaluate(
        "lme4", "", [job], y=table["train"], x=table["uvb"], e=exposure, **columns
    ):
        rates["lme4"] = found[0]
    deviance = lambda rate: 2 * special.kl_div(table["test"], np.asarray(rate) * exposure).sum()
    show("Melanoma: held-out deviance", {name: deviance(x) for name, x in rates.items()}, ".0f")


def headlines(folder, splits=8):
    """A gain is the chosen arm's click rate less the average of its test's arms."""
    arms, rng = pd.read_csv(folder / "headline_tests.csv.gz"), np.random.default_rng(0)
    tests, gains = arms["test"], {}
    gain = lambda rate, chosen: (rate - rate.groupby(tests).transform("mean"))[chosen].mean()
    for _ in range(splits):
        shown = arms["impressions"] // 2
        clicks = rng.hypergeometric(arms["clicks"], arms["impressions"] - arms["clicks"], shown)
        data, later = (
            eb.Binomial(clicks, trials=shown),
            (arms["clicks"] - clicks) / (arms["impressions"] - shown),
        )
        for name, rates in {
            "raw rates": data.raw,
            "NormalPrior, with clusters": eb.fit(data, eb.NormalPrior(), clusters=tests).mean,
            "the default, with clusters": eb.fit(data, clusters=tests).mean,
        }.items():
            rates = pd.Series(np.asarray(rates, float))
            chosen = rates.groupby(tests).idxmax()
            gains.setdefault(name, []).append((gain(rates, chosen), gain(later, chosen)))
    ratios = {name: np.divide(*np.sum(pairs, axis=0)) for name, pairs in gains.items()}
    show("Headline tests: claimed gain of the best arms over their held-out gain", ratios)


if __name__ == "__main__":
    commuting_zones()
    for study in (airway, melanoma, headlines) if sys.argv[1:] else ():
        study(Path(sys.argv[1]))
