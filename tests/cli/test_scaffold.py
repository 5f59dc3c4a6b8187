import tomllib
from runpy import run_path

import pytest

import simvi_mo as smo
from simvi_mo.cli.scaffold import new_plugin
from simvi_mo.testing import check_modality


def test_a_generated_plugin_passes(small_tissue, tmp_path):
    root = new_plugin("lipid-ions", tmp_path)
    assert list(tmp_path.iterdir()) == [root]
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    module, cls = project["entry-points"]["simvi_mo.modalities"]["lipid-ions"].split(":")
    check_modality(run_path(root / module / "__init__.py")[cls](), small_tissue["rna"])
    with pytest.raises(smo.InputError, match="already exists"):
        new_plugin("lipid_ions", tmp_path)


@pytest.mark.parametrize(("name", "message"), [("../up", "lower-case"), ("3d", "lower-case"), ("rna", "by simvi-mo")])
def test_unusable_plugin_names_write_nothing(tmp_path, name, message):
    with pytest.raises(smo.InputError, match=message):
        new_plugin(name, tmp_path)
    assert not list(tmp_path.iterdir())
