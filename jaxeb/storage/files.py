"""`save` and `load`: one file, of named arrays and a JSON description of them."""

import io
import json
import os
import secrets
import shutil
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxeb.core.pytree import Pytree
from jaxeb.fitting.result import Fit
from jaxeb.groups.result import GroupedFit
from jaxeb.model.prior import Prior
from jaxeb.runtime.arrays import is_traced
from jaxeb.storage.description import UnknownClassError, describe, rebuild
from jaxeb.storage.pickles import read_pickle

VERSION = 1
_DESCRIPTION = "jaxeb.json"


def save(path: str | os.PathLike[str], x: Prior | Fit | GroupedFit, *, data: bool = True) -> None:
    """Write a prior or a fit to one file, which later releases will open too.

    If saving fails, any file that was already at `path` is left whole.

    Args:
        path: Where to write. No suffix is added.
        x: A prior, a `Fit` or a `GroupedFit`.
        data: With `False` the file holds no unit's data or results. The fit can still `predict`.

    Example:
        >>> import os, tempfile, jaxeb as eb
        >>> path = os.path.join(tempfile.mkdtemp(), "prior.jaxeb")
        >>> eb.save(path, eb.NormalPrior(mean=1.0))
        >>> eb.load(path)
        NormalPrior(mean=1.0)
    """
    if not isinstance(x, Prior | Fit | GroupedFit):
        raise ValueError(f"`x` is a {type(x).__name__}. Give a prior, a `Fit` or a `GroupedFit`.")
    if is_traced(x):
        raise ValueError("`save` runs on the host. Call it outside `jit`, `vmap` and `grad`.")
    contents, arrays = describe(x if data or isinstance(x, Prior) else x._without_data())
    target = Path(path).resolve()
    draft = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with draft.open("xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(
                    _DESCRIPTION, json.dumps({"version": VERSION, "contents": contents})
                )
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], *, classes: Iterable[type] = ()) -> Any:
    """Read what `save` wrote, or a pickle from jaxeb 0.1.0. No code from the file is run.

    Args:
        path: The file.
        classes: Your own observation and prior, if it holds them. They are matched by name.

    Returns:
        The prior, `Fit` or `GroupedFit`.

    Raises:
        ValueError: If the file is cut short, is not jaxeb's, or is from a newer release.
    """
    own = {cls.__name__: cls for cls in classes}
    with open(path, "rb") as file:
        is_archive = file.read(2) == b"PK"
        file.seek(0)
        try:
            x = _read_archive(file, own) if is_archive else read_pickle(file, own)
            if not isinstance(x, Prior | Fit | GroupedFit):
                raise TypeError(f"it holds a {type(x).__name__}")
        except (UnknownClassError, _NewerFileError) as error:
            raise ValueError(f"`{path}` {error}") from None
        except Exception as error:
            raise ValueError(
                f"`{path}` is cut short, damaged, or not a prior or fit that jaxeb saved: {error}"
            ) from error
    if not isinstance(x, Prior) and x.mean.dtype != jax.dtypes.canonicalize_dtype(x.mean.dtype):
        raise ValueError(
            f'`{path}` holds a float64 fit. Call `jax.config.update("jax_enable_x64", True)` first.'
        )
    return x if isinstance(x, GroupedFit) else _on_device(x)


class _NewerFileError(Exception):
    pass


def _read_archive(file: Any, own: dict[str, type]) -> Any:
    with zipfile.ZipFile(file) as archive:
        header = json.loads(archive.read(_DESCRIPTION))
        if header["version"] > VERSION:
            raise _NewerFileError(
                f"has format version {header['version']}, and this jaxeb reads up to {VERSION}. "
                "Upgrade jaxeb."
            )
        # Read whole, so that each member's checksum is tested.
        read = lambda name: np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)
        return rebuild(header["contents"], read, own)


def _on_device(x: Any) -> Any:
    """Unlike `jax.device_put`, this keeps the columns' names, which are not part of a pytree."""
    if isinstance(x, Pytree):
        return x._replace(**{name: _on_device(value) for name, value in vars(x).items()})
    return jax.device_put(x) if isinstance(x, np.ndarray) else x
