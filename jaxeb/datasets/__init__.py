"""Small real datasets, each a dict of NumPy columns that `pandas.DataFrame` accepts as it is."""

from jaxeb.datasets.estimates import baseball, bcg, eight_schools

__all__ = ["baseball", "bcg", "eight_schools"]
