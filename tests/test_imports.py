"""Imports point one way: plugins see only the contract, and each layer of the core only those before it."""

import ast
import subprocess
import sys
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


def imported(path):
    """Give the dotted name of everything that a file imports, anywhere in it."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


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


@pytest.mark.parametrize(
    ("pattern", "absent"),
    [("simvi_mo", "torch"), ("simvi_mo/vae/*.py", "anndata"), ("simvi_mo/effects/*.py", "anndata")],
)
def test_parts_run_without_heavy_libraries(pattern, absent):
    modules = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in ROOT.glob(pattern)]
    script = f"import sys; sys.modules[{absent!r}] = None; import {', '.join(modules).replace('.__init__', '')}"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
