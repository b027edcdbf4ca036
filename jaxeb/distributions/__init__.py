"""Distributions of θ, their mixtures and their quantiles."""
