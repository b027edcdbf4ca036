"""Which of 20,000 genes differ between two groups of three samples? Simulated log expression.

Three samples say little about a gene's variance. The moderated test borrows from the other genes.
"""

import numpy as np
from scipy import stats

import jaxeb as eb

rng = np.random.default_rng(0)
genes, n = 20_000, 3
level = rng.uniform(4, 12, genes)
sd = np.sqrt(np.exp(-0.3 * level) * 6 / rng.chisquare(6, genes))  # faint genes are noisier
change = np.where(rng.random(genes) < 0.1, rng.normal(0, 1.5, genes), 0)
control = rng.normal(level - change / 2, sd, (n, genes))
treated = rng.normal(level + change / 2, sd, (n, genes))

difference = treated.mean(axis=0) - control.mean(axis=0)
s2 = (treated.var(axis=0, ddof=1) + control.var(axis=0, ddof=1)) / 2
average = (treated.mean(axis=0) + control.mean(axis=0)) / 2
variances = eb.SampleVariance(s2, df=2 * n - 2)
test = eb.moderated_t(difference, variances, unscaled_se=np.sqrt(2 / n), covariates=average)
print(f"Degrees of freedom: {test.df[0]:.1f}, up from {2 * n - 2}")

print(f"{np.sum(change != 0):,} genes truly differ. At a false discovery rate of 5%:")
ordinary = stats.ttest_ind(treated, control).pvalue
for name, p_values in [("Ordinary t", ordinary), ("Moderated t", test.p_value)]:
    found = stats.false_discovery_control(p_values) < 0.05
    print(f"  {name}: {found.sum()} found, {np.sum(found & (change == 0))} of them false")
