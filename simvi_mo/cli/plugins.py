"""The commands that list and create plugins."""

import shlex
from argparse import Namespace

from simvi_mo.cli.scaffold import new_plugin
from simvi_mo.errors import PluginError
from simvi_mo.plugin import registry


def list_installed(args: Namespace) -> None:
    rows = [("NAME", "PACKAGE", "VERSION", "STATUS")]
    for name, entries in registry.installed().items():
        try:
            registry.modality_class(name)
            status = "ok"
        except PluginError as error:
            status = str(error)
        rows += [
            (name, registry.package_of(entry), entry.dist.version if entry.dist else "", status) for entry in entries
        ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def create(args: Namespace) -> None:
    folder = shlex.quote(str(new_plugin(args.name, args.output).absolute()))
    print(f"Wrote {folder}. Install and test it with:\n  pip install -e {folder}\n  pytest {folder}")
