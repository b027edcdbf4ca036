"""Any prior with a centre and one spread, where the conjugate methods don't reach.

That is with clusters, with a scale that differs by unit, or with data that are not conjugate to it.
Laplace's method integrates over the coefficients and the clusters' effects. For normal data that
is exact.
"""
