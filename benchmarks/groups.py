"""`fit_groups` against a pandas `groupby` over PyMARE, and against a rectangular batch."""

import resource
import sys
import time

import numpy as np
import pandas as pd
import polars as pl
from harness import header, measure, row

import jaxeb as eb
from jaxeb.core.grouping import group_rows
from jaxeb.groups.layout import plan

ROWS, GROUPS, PEER_GROUPS = 10**6, 30_000, 300


def ragged(seed):
    """Lognormal group sizes with a mean of 33, from 1 to about 500."""
    rng = np.random.default_rng(seed)
    shares = rng.lognormal(0, 0.7, GROUPS)
    return 1 + rng.multinomial(ROWS - GROUPS, shares / shares.sum())


def simulate(sizes):
    """Variances spread 20 to 1, and anything from no heterogeneity to a great deal."""
    rng, group = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    v = 20 ** rng.random(len(group)) / 10
    y = rng.normal(size=len(group)) * np.sqrt(v + rng.uniform(0, 1.5, len(sizes))[group])
    return pd.DataFrame({"group": group, "y": y.astype("f4"), "se": np.sqrt(v).astype("f4")})


def reml(df, labels):
    data = eb.Normal(df["y"], se=df["se"])
    return eb.fit_groups(data, eb.NormalPrior(), labels, method="reml")


def pymare(df):
    from pymare.estimators import VarianceBasedLikelihoodEstimator

    estimator = VarianceBasedLikelihoodEstimator(method="REML")

    def variance(rows):
        y, se = rows.to_numpy(float).T[..., None]
        return estimator.fit(y=y, v=se**2, X=np.ones_like(y)).params_["tau2"].item()

    return df.groupby("group")[["y", "se"]].apply(variance)


def speed():
    df = simulate(ragged(0))
    subset = df[df["group"] < PEER_GROUPS].groupby("group").filter(lambda rows: len(rows) > 1)
    peer = measure(lambda: pymare(subset), 0)
    peer_seconds = peer.steady * GROUPS / len(peer.result)
    header(f"{ROWS:,} rows in {GROUPS:,} groups; PyMARE is timed on {len(peer.result)} and scaled")

    y, se = (df[name].to_numpy().reshape(-1, 32) for name in ("y", "se"))
    rectangle = lambda: eb.fit(eb.Normal(y, se=se), eb.NormalPrior(), method="reml")

    names = np.array([f"metric_{number:05}" for number in range(GROUPS)], object)
    kinds = {
        "integers": lambda group: group,
        "pandas categories": lambda group: pd.Series(pd.Categorical.from_codes(group, names)),
        "pandas strings": lambda group: pd.Series(names[group]),
        "polars strings": lambda group: pl.Series(names[group].tolist()),
        "a list of strings": lambda group: names[group].tolist(),
    }
    tables = {"sorted": df, "shuffled": df.sample(frac=1, random_state=0, ignore_index=True)}
    batch = []
    for kind, convert in kinds.items():
        for order, table in tables.items():
            labels = convert(table["group"])
            ours = measure(lambda table=table, labels=labels: reml(table, labels), 0.7)
            batch.append(measure(rectangle, 0.1))
            close = np.isclose(
                ours.result.prior.variance[peer.result.index], peer.result, atol=1e-4
            )
            assert close.mean() > 0.99  # PyMARE now and then stops on a lower peak
            finding = measure(lambda labels=labels: group_rows(labels), 0.1).steady
            row(f"{kind}, {order} (labels: {finding * 1e3:.0f} ms)", ours, peer_seconds)
    fastest = batch[0]._replace(steady=min(timing.steady for timing in batch))
    row(f"`fit` on a {y.shape} batch", fastest, peer_seconds)


def shapes_of(sizes):
    grouping = group_rows(np.repeat(np.arange(len(sizes)), sizes))
    return [tile.shape for tile in plan(grouping, np.arange(len(sizes)))]


def shapes():
    """How much is padded, and how often a table like the last one needs no new compilation."""
    tiles = [shapes_of(ragged(seed)) for seed in range(21)]
    print(f"{len(set(tiles[0]))} shapes, {np.prod(tiles[0], axis=1).sum() / ROWS:.2f} cells a row")
    new = [len(set(later) - set(tiles[0])) for later in tiles[1:]]
    print(f"New shapes in each of 20 similar tables: {new}")


def memory():
    """Sizes from 1 to 100,000 in one table."""
    peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    sizes = 100_000 // np.arange(1, 100_001)
    df = simulate(sizes)
    before, start = peak(), time.perf_counter()
    reml(df, df["group"])
    print(f"{len(df):,} rows in {len(sizes):,} groups, {len(set(shapes_of(sizes)))} shapes:")
    print(f"first call {time.perf_counter() - start:.1f} s, and {peak() - before:.0f} MiB at most;")
    print(f"later calls {measure(lambda: reml(df, df['group'])).steady * 1e3:.0f} ms")


if __name__ == "__main__":
    {"speed": speed, "shapes": shapes, "memory": memory}[(*sys.argv, "speed")[1]]()
