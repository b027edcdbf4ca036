"""Checks of a fitted prior against the data. They run on the host, in float64."""
