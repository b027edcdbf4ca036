"""Small real datasets, each a dict of NumPy columns that `pandas.DataFrame` accepts as it is."""

from jaxeb.datasets.counts import lymph_nodes, pumps
from jaxeb.datasets.estimates import baseball, bcg, commuting_zones, eight_schools
from jaxeb.datasets.frequencies import insurance_claims, shakespeare

__all__ = [
    "baseball",
    "bcg",
    "commuting_zones",
    "eight_schools",
    "insurance_claims",
    "lymph_nodes",
    "pumps",
    "shakespeare",
]
