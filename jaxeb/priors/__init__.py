"""Families of priors: the marginal likelihood and the posterior that each one gives."""
