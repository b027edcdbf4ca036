"""The public features that `test_promises.py` holds to the library's common promises.

Each module here lists its own in `FEATURES`, one line apiece.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Feature(NamedTuple):
    """A function of one dataset or of a batch, and inputs to try it on.

    Attributes:
        function: Maps `(*inputs, where)` to a pytree of arrays with the batch axes first.
        inputs: Arrays with a leading axis of four datasets.
            NaN at the start of the first one must make a dataset invalid.
        where: The datasets' masks, or None if the feature takes none.
        order: How many derivatives exist.
    """

    function: Callable
    inputs: tuple[np.ndarray, ...]
    where: np.ndarray | None = None
    order: int = 2


def normal_inputs(k=8):
    """y and se for four datasets. The second is so tight that plug-in variances are 0."""
    rng = np.random.default_rng(5)
    se = rng.uniform(0.5, 1.5, (4, k))
    y = 0.7 + rng.normal(size=(4, k)) * np.array([[2.5], [0.1], [3.0], [2.0]])
    return y, se


def masks(k=8):
    """Only the third dataset has units left out."""
    where = np.ones((4, k), bool)
    where[2, [1, -1]] = False
    return where


def all_features():
    modules = (
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    )
    return {name: feature for module in modules for name, feature in module.FEATURES.items()}
