"""Imports point one way: plugins see only the contract, and each layer of the core only those before it."""

import ast
import subprocess
import sys
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import simvi_mo.plugin

ROOT = Path(__file__).parents[1]
CORE = sorted((ROOT / "simvi_mo").rglob("*.py"))
PLUGINS = [path for path in sorted((ROOT / "plugins").rglob("*.py")) if not {"tests", "build"} & set(path.parts[-4:])]

#: Each part may import only from those before it.
LAYERS = [
    "version", "errors", "config", "diagnostics", "_utils", "plugin", "data", "closed_form", "vae", "effects",
    "differential", "regulatory", "fitting", "io", "tl", "pl", "report", "datasets", "testing", "__init__", "cli",
    "__main__",
]  # fmt: skip


def imports_in(source, package):
    """Yield each import's dotted name and source module, also of those in functions and for types."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((f"{module}.{alias.name}", module) for alias in node.names)


def imports_of(path):
    return list(imports_in(path.read_text("utf-8"), ".".join(path.relative_to(ROOT).parts[:-1])))


def imported(path):
    return [name for name, _ in imports_of(path)]


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def circle_among(imports):
    """Give modules that import each other in a circle, if any. ``from a import b`` needs ``a``, and any ``a.b``."""
    needs = {
        module: {each for name, source in names for each in (name, source) if each in imports} - {module}
        for module, names in imports.items()
    }
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        return error.args[1]
    return []


def part_of(path):
    return path.relative_to(ROOT / "simvi_mo").parts[0].removesuffix(".py")


def test_the_core_imports_no_plugin():
    assert len(CORE) > 50
    assert [(path, name) for path in CORE for name in imported(path) if name.startswith("simvi_mo_")] == []


def test_plugins_import_only_the_public_contract():
    assert len(PLUGINS) >= 4
    public = {f"simvi_mo.plugin.{name}" for name in simvi_mo.plugin.__all__}
    for path in PLUGINS:
        ours = {name for name in imported(path) if name.startswith("simvi_mo")} - public
        assert all(name.split(".")[0] == path.parent.name for name in ours), (path, ours)


def test_imports_point_up_the_layers():
    backwards = [
        (str(path.relative_to(ROOT)), name)
        for path in CORE
        for name in imported(path)
        if name.startswith("simvi_mo.") and LAYERS.index(name.split(".")[1]) > LAYERS.index(part_of(path))
    ]
    assert backwards == []


def test_no_modules_import_each_other_in_a_circle():
    assert circle_among({module_of(path): imports_of(path) for path in CORE}) == []


@pytest.mark.parametrize(
    "closing", ["import p.a", "if TYPE_CHECKING:\n from p.a import A", "def f():\n from . import a", "from p import B"]
)
def test_a_circle_is_found_however_it_is_closed(closing):
    sources = {"p": "from p.a import A", "p.a": "from p.b import B", "p.b": "import os"}
    assert not circle_among({module: list(imports_in(source, "p")) for module, source in sources.items()})
    sources["p.b"] = closing
    assert {"p.a", "p.b"} <= {*circle_among({module: list(imports_in(text, "p")) for module, text in sources.items()})}


def test_the_top_level_holds_few_modules_and_no_class_shares_its_name():
    assert len(list((ROOT / "simvi_mo").glob("*.py"))) <= 8
    nodes = (node for path in CORE for node in ast.parse(path.read_text("utf-8")).body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_one_module_names_the_private_slots_of_a_fit():
    slots = {"simvi_mo_treatment", "simvi_mo_cells", "simvi_mo_connectivities"}
    naming = {
        module_of(path)
        for path in CORE
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Constant) and node.value in slots
    }
    assert naming == {"simvi_mo.data.slots"}


@pytest.mark.parametrize(
    ("pattern", "absent"),
    [
        ("simvi_mo/__init__.py", "torch"),
        ("simvi_mo/tl/__init__.py", "torch"),
        ("simvi_mo/io/*.py", "torch"),
        ("simvi_mo/differential/*.py", "anndata"),
        ("simvi_mo/vae/*.py", "anndata"),
        ("simvi_mo/effects/*.py", "anndata"),
    ],
)
def test_parts_run_without_heavy_libraries(pattern, absent):
    script = f"import sys, {', '.join(map(module_of, ROOT.glob(pattern)))}; assert {absent!r} not in sys.modules"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
