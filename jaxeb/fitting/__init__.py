"""`fit`, the methods that learn a prior, and the `Fit` that they return."""

from jaxeb.fitting import conjugate, mixtures, multivariate  # noqa: F401  (they register learners)
