"""Architecture rules, checked on the syntax trees of the source."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.helpers import ROOT

# Each layer may import only the layers before it.
LAYERS = {
    "utils": [
        "core", "ops", "general", "config", "concurrency", "net", "sources", "storage", "preprocess", "postprocess",
        "analytics", "replay", "engine", "quantization", "visualization", "sinks", "journal", "distributed", "server",
        "evaluation", "api", "serving", "cli", "entry_points", "install_light",
    ],
    "models": [
        "errors", "files", "ops", "arrays", "config", "prediction", "base", "weights", "layers", "backends",
        "families", "quantization", "load", "api",
    ],
}  # fmt: skip
SYNTAX_TREES = {
    path: ast.parse(path.read_text("utf-8")) for root in LAYERS for path in sorted((ROOT / root).rglob("*.py"))
}


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {get_module_name(path): path for path in SYNTAX_TREES}


def iter_imports(path):
    """Yield the modules of this project that `path` imports: at the top level, in functions, for type checking, or by
    passing a relative name to `import_module`."""
    package = get_module_name(path.with_name("__init__.py"))
    imports_by_name = "import_module" in path.read_text("utf-8")
    for node in ast.walk(SYNTAX_TREES[path]):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = resolve_name("." * node.level + (node.module or ""), package)
            yield from (name if (name := f"{source}.{alias.name}") in MODULES else source for alias in node.names)
        elif imports_by_name and isinstance(node, ast.Constant) and re.fullmatch(r"\.+\w[\w.]*", str(node.value)):
            yield from {resolve_name(node.value, package)} & MODULES.keys()


IMPORTS = {name: set(iter_imports(path)) for name, path in MODULES.items()}


@pytest.mark.parametrize("root", LAYERS)
def test_layers_import_only_earlier_layers(root):
    layers = LAYERS[root]
    assert {path.stem for path in (ROOT / root).iterdir() if not path.name.startswith("_")} == set(layers)
    rank = {name: layers.index(name.split(".")[1]) for name in MODULES if name.startswith(f"{root}.")}
    assert [(name, imported) for name in rank for imported in IMPORTS[name] if rank[imported] > rank[name]] == []


def test_project_imports_are_relative():
    for path, tree in SYNTAX_TREES.items():
        nodes = list(ast.walk(tree))
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
        assert {name.split(".")[0] for name in names}.isdisjoint({*LAYERS, "detect", "val"}), path


@pytest.mark.parametrize("depth", range(2, max(name.count(".") for name in MODULES) + 2))
def test_no_import_cycles(depth):
    """A package at `depth` counts as one node, so the greatest depth checks single modules."""
    sorter = TopologicalSorter()
    for name, imports in IMPORTS.items():
        importer, *imported = (".".join(module.split(".")[:depth]) for module in (name, *imports))
        sorter.add(importer, *set(imported) - {importer})
    sorter.prepare()  # raises CycleError, which lists the cycle


def test_only_the_scheduler_starts_threads():
    thread_starting_modules = {
        path.name
        for path in SYNTAX_TREES
        if re.search(r"\b(Thread|Timer|\w*PoolExecutor|ThreadPool)\(", path.read_text())
    }
    assert thread_starting_modules == {"scheduler.py"}


def test_no_print_calls_and_no_family_names_in_utils():
    for path, tree in SYNTAX_TREES.items():
        assert "print" not in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}, path
        if path.is_relative_to(ROOT / "utils"):
            texts = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
            assert texts.isdisjoint({"yolov5", "ultralytics", "detr"}), path


def test_class_names_are_unique():
    """Each family may have its own Network and its own blocks."""
    trees = (tree for path, tree in SYNTAX_TREES.items() if "families" not in path.parts)
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_package_has_its_tests():
    packages = {path.parent.relative_to(ROOT) for root in LAYERS for path in (ROOT / root).glob("*/__init__.py")}
    assert [path for path in packages if not any((ROOT / "tests" / path).rglob("test_*.py"))] == []
