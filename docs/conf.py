"""Sphinx's settings, and a check that the API reference leaves no public name out."""

import inspect
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util import logging

import jaxeb

logger = logging.getLogger(__name__)

project = html_title = "jaxeb"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = html_copy_source = False
myst_heading_anchors = 3

default_role = "literal"  # docstrings mark code with single backticks
autodoc_inherit_docstrings = napoleon_attr_annotations = False
napoleon_numpy_docstring = False
autodoc_typehints = "none"
autodoc_member_order = "bysource"
toc_object_entries_show_parents = "hide"


def public_names(module: ModuleType) -> Iterator[str]:
    """What a module exports, and the members of the results that users are handed."""
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from public_names(value)
            continue
        yield path
        if value in (jaxeb.Fit, jaxeb.GroupedFit, jaxeb.Evaluation):
            for member, code in vars(value).items():
                if member[0] != "_" and isinstance(code, property | FunctionType):
                    yield f"{path}.{member}"


def require_every_name(app: Sphinx, env: BuildEnvironment) -> None:
    for name in sorted(set(public_names(jaxeb)) - set(env.domains["py"].objects)):
        logger.warning(f"{name} is public, but is not in the API reference")


def prepare(app: Sphinx, what: str, name: str, value: Any, options: Any, lines: list[str]) -> None:
    """Require a docstring, and stop Napoleon from reading the words before a colon as a type."""
    if not any(lines):
        logger.warning(f"{name} has no docstring")
    elif what in ("property", "attribute"):
        lines[0] = f": {lines[0]}"
    elif "Returns:" in lines:
        first = lines.index("Returns:") + 1
        lines[first] = f"    : {lines[first].lstrip()}"


def setup(app: Sphinx) -> None:
    app.connect("env-check-consistency", require_every_name)
    app.connect("autodoc-process-docstring", prepare, priority=400)  # before Napoleon
