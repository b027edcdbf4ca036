"""Priors that are finite mixtures, and so learn their shape."""
