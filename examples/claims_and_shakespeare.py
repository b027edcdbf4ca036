"""Two classic answers from counts of counts: next year's claims, and Shakespeare's unused words."""

import numpy as np

import jaxeb as eb

table = eb.datasets.insurance_claims()
data = eb.Poisson(np.repeat(table["claims"], table["policies"]))
one_of_each = np.cumsum(table["policies"]) - 1
ratios = np.asarray(eb.robbins(data, monotone=False))[one_of_each]
published = [0.168, 0.363, 0.527, 1.33, 1.43, 6.00, 1.75]  # Efron and Hastie (2016), table 6.1

print("claims  policies  Robbins's ratio  published")
for row in zip(table["claims"], table["policies"], ratios, published, strict=False):
    print("{:6}  {:8}  {:15.3g}  {:9.3g}".format(*row))

words = eb.datasets.shakespeare()["words"]
multiples = [0.5, 1.0, 2.0, 5.0]
print("\nNew words in a text t times as long as all of Shakespeare:")
for t, estimate, sd in zip(multiples, *eb.unseen_species(words, multiples), strict=True):
    print(f"t = {t:3}: {estimate:6,.0f} ± {sd:,.0f}")
print("At t = 1, Efron and Thisted (1976) print 11,430. This table's series sums to 11,486.")
