"""The rules that keep the packages apart, the algorithms short, and the public names documented."""

import ast
import importlib
import inspect
import re
from collections import Counter
from dataclasses import fields, is_dataclass
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Protocol

import pytest

import algos

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "algos": {"rollout", "rewards", "sharding"},
    "rollout": {"sharding"},
    "rewards": {"sharding"},
    "sharding": set(),
}
OWNER = {"deepspeed": "sharding", "torch.distributed": "sharding", "vllm": "rollout", "trl": None}
SOURCES = [path for package in MAY_IMPORT for path in sorted((ROOT / package).rglob("*.py"))]
ALGORITHMS = [ROOT / f"{module.replace('.', '/')}.py" for module in algos._ALGORITHMS.values()]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))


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
    shared = [path for path in SOURCES if path.parent not in (ROOT / "algos", ROOT / "algos/losses")]
    names = re.compile(
        r"(?<![a-z])(grpo|remax|dpo|rloo|(ppo|kto|(?-i:SFT))(?![a-z]))", re.IGNORECASE
    )  # `sft` is a loss
    assert [path for path in shared if names.search(path.read_text())] == []


@pytest.mark.parametrize(
    ("path", "most"),
    [("algos/remax.py", 79), ("examples/rloo.py", 40), *((str(path.relative_to(ROOT)), 120) for path in ALGORITHMS)],
)
def test_an_algorithm_is_short(path, most):
    assert len((ROOT / path).read_text().splitlines()) <= most


def private_names(path, packages):
    """What the file imports from `packages` that is not in their `__all__`."""
    for used in modules_used(path.read_text()):
        package, _, name = used.partition(".")
        if package in packages and name and name not in importlib.import_module(package).__all__:
            yield used


@pytest.mark.parametrize("path", [*ALGORITHMS, *EXAMPLES], ids=lambda path: str(path.relative_to(ROOT)))
def test_algorithms_and_examples_need_only_public_names(path):
    assert list(private_names(path, MAY_IMPORT)) == []


def test_algos_uses_only_the_other_packages_public_names():
    paths = [path for path in SOURCES if path.is_relative_to(ROOT / "algos")]
    assert [name for path in paths for name in private_names(path, MAY_IMPORT["algos"])] == []


def test_the_check_for_private_names_finds_one():
    assert "sharding.errors.UserError" in private_names(ROOT / "sharding/options.py", MAY_IMPORT)


def test_algos_has_no_import_cycle():
    """Imports inside functions and those for type checking count too. Only the package's own `__init__` is left out."""
    modules = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path
        for path in SOURCES
        if path.is_relative_to(ROOT / "algos") and path.name != "__init__.py"
    }
    graph = {}
    for module, path in modules.items():
        used = set(modules_used(path.read_text()))
        graph[module] = (used | {name.rpartition(".")[0] for name in used}) & modules.keys()
    order = list(TopologicalSorter(graph).static_order())  # which raises on a cycle
    assert order.index("algos.base.algorithm") < order.index("algos.trainer.trainer") < order.index("algos.setup.api")


def test_no_two_files_or_classes_share_a_name():
    one_in_each_package = {"__init__", "__main__", "options", "conformance", "registry"}
    files = Counter(path.stem for path in SOURCES if path.stem not in one_in_each_package)
    nodes = [node for path in SOURCES for node in ast.walk(ast.parse(path.read_text()))]
    classes = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in (files | classes).items() if count > 1] == []


def test_one_helper_patches_forward():
    patches = re.compile(r"\.forward = |del .*\.forward|(setattr|delattr|pop)\(.*\"forward\"")
    assert [path.name for path in SOURCES if patches.search(path.read_text())] == ["forward_patch.py"]


def documented_things():
    """Each public class and function, and the members that such a class does not inherit."""
    for package in map(importlib.import_module, [*MAY_IMPORT, "algos.losses"]):
        for name in package.__all__:
            value = getattr(package, name)
            if callable(value):
                yield value
            if inspect.isclass(value):
                skipped = {*inspect.get_annotations(value), *(name for base in value.__bases__ for name in dir(base))}
                new_names = [name for name in vars(value) if not name.startswith("_") and name not in skipped]
                members = [getattr(value, name) for name in new_names]
                yield from (member for member in members if inspect.isroutine(member) or isinstance(member, property))


def arguments_to_document(thing):
    if not callable(thing):
        return []
    if inspect.isclass(thing) and ("__init__" not in vars(thing) or Protocol in thing.__bases__):
        return []
    flags = {field.name for field in fields(thing) if "help" in field.metadata} if is_dataclass(thing) else set()
    names = inspect.signature(thing).parameters.keys() - flags - {"self"}
    return [name for name in names if not name.startswith("_")]


def test_public_names_have_docstrings_that_cover_their_arguments():
    missing = {}
    for thing in documented_things():
        docstring = thing.__doc__ or ""
        is_generated = inspect.isclass(thing) and docstring.startswith(f"{thing.__name__}(")
        names = [name for name in arguments_to_document(thing) if not re.search(rf"`{name}\b|\b{name}: ", docstring)]
        if names or not docstring or is_generated:
            missing[getattr(thing, "__qualname__", thing)] = names
    assert missing == {}
