"""Draw the README's picture: eighteen batting averages shrunk, and what happened next."""

import matplotlib.pyplot as plt

import jaxeb as eb

players = eb.datasets.baseball()
hits, at_bats, later = players["hits"], players["at_bats"], players["later_average"]
raw = hits / at_bats
se = (raw.mean() * (1 - raw.mean()) / at_bats) ** 0.5
fit = eb.fit(eb.Normal(raw, se=se), eb.NormalPrior())

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 4), layout="constrained", sharey=True)
eb.plot.shrinkage(fit, labels=players["player"], ax=left)
left.set(title="Batting averages after 45 at-bats", ylabel="")

for name, estimates, colour in [("raw", raw, "0.6"), ("shrunken", fit.mean, "#0072b2")]:
    error = ((estimates - later) ** 2).mean() ** 0.5
    right.plot(later, estimates, "o", color=colour, label=f"{name}: typical error {error:.3f}")
    print(f"{name:9}{error:.3f}")
right.axline((0.25, 0.25), slope=1, color="0.3", linewidth=0.8, label="a perfect prediction")
right.set(title="As predictions", xlabel="average over the rest of the season")
right.legend(fontsize="small", loc="upper left")
for ax in (left, right):
    ax.spines["top"].set_visible(False)
right.spines["right"].set_visible(False)

figure.savefig("shrinkage.png", dpi=90)
