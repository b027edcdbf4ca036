"""Saving priors and fits, and opening what earlier releases stored."""
