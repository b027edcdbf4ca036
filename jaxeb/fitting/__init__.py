"""`fit`, the methods that learn a prior, and the `Fit` that they return."""

from jaxeb.fitting import conjugate  # noqa: F401  (registers its learner)
