"""Imports point downward, in the order of the table in docs/architecture.md."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_each_part_imports_only_from_those_below_it():
    table = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    layers = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", table, re.MULTILINE)
    for path in set((ROOT / "jaxeb").rglob("*.py")) - {ROOT / "jaxeb/__init__.py"}:
        own = layers.index(path.relative_to(ROOT / "jaxeb").parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxeb."):
                assert layers.index(node.module.split(".")[1]) >= own, f"{path}: {node.module}"


def test_no_modules_import_each_other_even_for_types():
    imports = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): {
            node.module
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
            if isinstance(node, ast.ImportFrom)
        }
        for path in (ROOT / "jaxeb").rglob("*.py")
    }
    order = list(TopologicalSorter(imports).static_order())  # a cycle raises
    assert order.index("jaxeb.core.pytree") < order.index("jaxeb.fitting.result")


def test_nothing_tests_a_modules_name_or_asks_which_prior_it_has():
    for path in (ROOT / "jaxeb").rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        assert "jaxeb." not in re.findall(r'startswith\("(.*?)"', text), path
        assert not re.search(r"isinstance\([^,]+, [\w |]*\wPrior", text), path
