"""Distributions of θ, their mixture, and their quantiles."""
