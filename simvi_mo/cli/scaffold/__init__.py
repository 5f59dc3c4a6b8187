"""Write a new modality plugin as a package that installs and passes its tests."""

import re
from importlib.resources import files
from pathlib import Path
from string import Template
from tempfile import TemporaryDirectory

from simvi_mo._utils.files import PathLike
from simvi_mo.errors import InputError
from simvi_mo.plugin import API_VERSION, registry

__all__ = ["new_plugin"]

_TEMPLATE_OF = {
    "pyproject.toml": "pyproject.toml.in",
    "README.md": "README.md.in",
    "$module/__init__.py": "module.py.in",
    "tests/test_$identifier.py": "tests.py.in",
}


def new_plugin(name: str, folder: PathLike = ".") -> Path:
    """Write the package ``simvi-mo-NAME``, with a Poisson likelihood to start from.

    Parameters
    ----------
    name
        What users will call the modality, such as ``"metabolite"``.
    folder
        Where to create the package's own folder.

    Returns
    -------
    The package's folder.
    """
    if not re.fullmatch(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*", name):
        raise InputError(
            f"{name!r} cannot name a plugin. Use lower-case letters, digits and _, starting with a letter."
        )
    if name in (installed := registry.installed()):
        owner = registry.package_of(installed[name][0])
        raise InputError(f"The modality {name!r} is already provided by {owner}. Choose another name.")
    words = re.split("[_-]", name)
    fields = {
        "name": name,
        "identifier": "_".join(words),
        "package": "-".join(["simvi-mo", *words]),
        "module": "_".join(["simvi_mo", *words]),
        "cls": "".join(map(str.capitalize, [*words, "modality"])),
        "api_version": str(API_VERSION),
    }
    root = Path(folder) / fields["package"]
    if root.exists():
        raise InputError(f"{root} already exists. Move it, or choose another name or folder.")
    root.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".partial-", dir=root.parent) as scratch:
        partial = Path(scratch) / root.name
        for destination, template in _TEMPLATE_OF.items():
            path = partial / Template(destination).substitute(fields)
            path.parent.mkdir(parents=True, exist_ok=True)
            text = (files(__name__) / "templates" / template).read_text("utf-8")
            path.write_text(Template(text).substitute(fields), "utf-8")
        partial.rename(root)
    return root
