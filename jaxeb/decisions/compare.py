"""Choosing between models by how well they predict units that they were not fitted to."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxeb.core.checks import require_key, whole_number
from jaxeb.fitting.fit import fit
from jaxeb.fitting.summaries import Dataset
from jaxeb.model.prior import Prior
from jaxeb.model.units import PREDICTORS
from jaxeb.observations.base import Observation
from jaxeb.runtime.arrays import is_traced

MAX_FOLDS = 100


def compare(
    data: Observation,
    models: Mapping[Any, Prior | Mapping[str, Any] | None],
    key: Array,
    *,
    folds: int = 10,
) -> dict[str, np.ndarray]:
    """Cross-validate models of one dataset. All of a model's folds are fitted as one batch.

    Each unit is scored by the log likelihood of its data, under the prior that the other folds
    give. A gap of less than about twice its standard error is no evidence.

    Args:
        data: An observation with one axis of units.
        models: A dict from names to priors, or to dicts of `fit`'s arguments. `None` or `{}` is
            the default model.
        key: A JAX random key, which deals the units into folds.
        folds: How many. With fewer units than that, each is left out alone.

    Returns:
        Columns with a row per model, in the order given: `model`, `log_likelihood`, its `gap`
        below the best model's, and the gap's standard error `se`.

    Example:
        >>> import jax, numpy as np, jaxeb as eb
        >>> rng = np.random.default_rng(0)
        >>> x = rng.normal(size=100)
        >>> data = eb.Normal(2 * x + rng.normal(size=100), se=0.5)
        >>> prior = eb.NormalPrior()
        >>> models = {"plain": prior, "with x": {"prior": prior, "covariates": x}}
        >>> table = eb.compare(data, models, jax.random.key(0))
        >>> (table["gap"] > 2 * table["se"]).tolist()
        [True, False]
    """
    require_key(key)
    if not isinstance(data, Observation) or len(data.shape) != 1 or is_traced(data):
        raise ValueError(
            "`data` must be an observation of one dataset, outside any transformation."
        )
    if not isinstance(models, Mapping) or not models:
        raise ValueError(
            '`models` must be a dict, such as `{"default": None, "normal": eb.NormalPrior()}`.'
        )
    if (folds := whole_number("folds", folds, 2)) > MAX_FOLDS:
        raise ValueError(f"`folds` is {folds}; the limit is {MAX_FOLDS}.")
    used = np.asarray(data.used_in_fit)
    if (count := int(used.sum())) < 5:
        raise ValueError(
            f"`data` has {count} observed units, and cross-validation needs 5 or more."
        )
    folds, fold_of = min(folds, count), np.full(len(used), -1)
    fold_of[used] = (
        np.random.default_rng(np.asarray(jax.random.key_data(key))).permutation(count) % folds
    )
    held_out = fold_of == np.arange(folds)[:, None]

    copies = jax.tree.map(lambda x: np.broadcast_to(x, (folds, *x.shape)), data)
    copies = jax.device_put(copies)._replace(_columns=data._columns)
    masked = lambda mask: copies._replace(_mask=jax.device_put(mask.astype(data.dtype)))
    scores = []
    for name, model in models.items():
        arguments = dict(model) if isinstance(model, Mapping) else {"prior": model}
        if arguments.get("weights") is not None:
            raise ValueError(
                f"Model {name!r} has `weights`. Repeat the entries, so that each unit has a fold."
            )
        data.require_aligned(**{x: arguments.get(x) for x in PREDICTORS})
        try:
            fitted = fit(masked(used & ~held_out), **arguments)
        except ValueError as error:
            raise ValueError(
                f"Model {name!r} can't be fitted to the folds, which are datasets with some units "
                f"left out. A covariate that marks only one unit has that effect. {error}"
            ) from None
        others = fitted._units._replace(
            data=masked(held_out), fresh=fitted._units.clusters is not None
        )
        terms = np.asarray(fitted._replace(_units=others)._each(Dataset.unit_log_marginals), float)
        scores.append(terms[fold_of[used], np.flatnonzero(used)])

    totals = np.sum(scores, axis=1)
    with np.errstate(invalid="ignore"):  # a model that can't be fitted scores −inf
        gaps = scores[np.argmax(totals)] - np.array(scores)
        se = gaps.std(axis=1, ddof=1) * count**0.5
    names = np.fromiter(models, object, len(models))
    return {"model": names, "log_likelihood": totals, "gap": gaps.sum(axis=1), "se": se}
