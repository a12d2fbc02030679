"""The rules that keep the packages apart and the algorithms short."""

import ast
import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "algos": {"rollout", "rewards", "sharding"},
    "rollout": {"sharding"},
    "rewards": {"sharding"},
    "sharding": set(),
}
OWNER = {"deepspeed": "sharding", "torch.distributed": "sharding", "vllm": "rollout", "trl": None}
SOURCES = [path for package in MAY_IMPORT for path in sorted((ROOT / package).rglob("*.py"))]


def modules_used(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and ast.unparse(node) == "torch.distributed":
            yield "torch.distributed"


def breaches(package, source):
    owners = OWNER | {other: other for other in MAY_IMPORT.keys() - MAY_IMPORT[package]}
    return [
        name
        for name in modules_used(source)
        if any(f"{name}.".startswith(f"{module}.") and owner != package for module, owner in owners.items())
    ]


def test_imports_run_one_way():
    found = {path: breaches(path.relative_to(ROOT).parts[0], path.read_text()) for path in SOURCES}
    assert len(found) > 20
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("package", "source"),
    [
        ("rewards", "def f():\n    from rollout.groups import Group"),
        ("sharding", "import algos"),
        ("algos", "from torch import distributed"),
        ("rollout", "torch.distributed.barrier()"),
        ("algos", "import vllm"),
        ("sharding", "import trl"),
    ],
)
def test_the_import_check_catches_a_breach(package, source):
    assert breaches(package, source)


def test_only_an_algorithms_own_module_knows_its_name():
    shared = [path for path in SOURCES if path.parent != ROOT / "algos"]
    assert [path for path in shared if re.search(r"(?<![a-z])(grpo|remax|dpo)", path.read_text(), re.IGNORECASE)] == []


@pytest.mark.parametrize(("path", "most"), [("algos/remax.py", 79), ("examples/rloo.py", 40)])
def test_an_algorithm_is_short(path, most):
    assert len((ROOT / path).read_text().splitlines()) <= most


@pytest.mark.parametrize("path", ["algos/grpo.py", "algos/remax.py", "algos/dpo.py", "examples/rloo.py"])
def test_an_algorithm_needs_only_public_names(path):
    ours = [name.partition(".") for name in modules_used((ROOT / path).read_text()) if name.split(".")[0] in MAY_IMPORT]
    assert ours
    for package, _, name in ours:
        module = importlib.import_module(package)
        assert name in module.__all__
        assert getattr(module, name).__name__ == name
