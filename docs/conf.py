"""Sphinx's settings, and a check that the API reference leaves no public name out."""

import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util import logging

import jaxeb

project = html_title = "jaxeb"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = html_copy_source = False
myst_heading_anchors = 2
smartquotes = False

default_role = "literal"  # docstrings mark code with single backticks
add_module_names = autodoc_inherit_docstrings = False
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
        if name in ("Fit", "GroupedFit", "Evaluation"):
            yield from (f"{path}.{member}" for member in dir(value) if member[0] != "_")


def require_every_name(app: Sphinx, env: BuildEnvironment) -> None:
    for name in sorted(set(public_names(jaxeb)) - set(env.domains["py"].objects)):
        logging.getLogger(__name__).warning(f"{name} is public, but is not in the API reference")


def require_a_docstring(app: Sphinx, what: str, name: str, *details: Any) -> None:
    if what in ("class", "function") and not details[-1]:
        logging.getLogger(__name__).warning(f"{name} has no docstring")


def setup(app: Sphinx) -> None:
    app.connect("env-check-consistency", require_every_name)
    app.connect("autodoc-process-docstring", require_a_docstring)
