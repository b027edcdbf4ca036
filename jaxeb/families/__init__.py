"""A folder per family of priors, which holds its prior, its search and its posterior."""

# Importing a learner registers it.
import jaxeb.families.covariances.learner
import jaxeb.families.laplace.learner
import jaxeb.families.multivariate.learner
import jaxeb.families.quadrature.learner  # noqa: F401
