"""The folder in which a run keeps each finished step, until all its results are in place."""

from __future__ import annotations

import hashlib
import json
import shutil
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import Any

from simvi_mo._utils.archives import read_archive, write_archive
from simvi_mo._utils.files import atomic_write
from simvi_mo.errors import InputError
from simvi_mo.io.samples import Sample
from simvi_mo.version import __version__

NAME = "simvi_mo_unfinished"
_MARKER = "run.json"
#: The options that may change when a run is resumed.
_FREE = {"quiet", "traceback", "overwrite", "output", "samples", "scheduler", "device", "backed", "checkpoint"}


class Unfinished:
    """A step is done if its note and the files that the note lists are there."""

    def __init__(self, args: Namespace, samples: Sequence[Sample]) -> None:
        self.path, self._identity = args.output.expanduser().absolute() / NAME, _identity(args, samples)
        self._marker = self.path / _MARKER
        self.resumes = self._marker.is_file() and self._marker.read_text() == self._identity
        if self.path.exists() and not self._marker.is_file() and any(self.path.glob("[!.]*")):
            raise InputError(f"{self.path} was not written by an earlier run. Give another folder with -o.")
        if self._marker.is_file() and not (self.resumes or args.overwrite):
            raise InputError(
                f"{self.path} holds a stopped run of other samples, files or options. Repeat its command to resume "
                "it, or pass --overwrite to start again."
            )

    def begin(self) -> None:
        if self.path.exists():
            self.remove()
        with atomic_write(self._marker) as marker:
            marker.write_text(self._identity)
        self.resumes = True

    def require_reachable(self) -> None:
        if not self._marker.is_file():
            raise InputError(f"A worker cannot see {self.path}. Give -o a folder that all machines share.")

    def finish(self, step: str, files: Iterable[str], **notes: Any) -> None:
        write_archive(self.path / f"{step}.done", "checkpoint", notes | {"files": list(files)})

    def notes(self, step: str) -> dict[str, Any] | None:
        """Give what was noted when the step was finished, or None if it is still to do."""
        if not (self.resumes and (self.path / f"{step}.done").is_file()):
            return None
        notes = read_archive(self.path / f"{step}.done", "checkpoint")
        return notes if all((self.path / name).is_file() for name in notes["files"]) else None

    def remove(self) -> None:
        # The marker goes last, so that a kill on the way leaves a folder that is still known as ours.
        for file in sorted(self.path.iterdir(), key=lambda file: (file.name == _MARKER, file.suffix != ".done")):
            shutil.rmtree(file) if file.is_dir() else file.unlink()
        self.path.rmdir()


def _identity(args: Namespace, samples: Sequence[Sample]) -> str:
    """Describe a run by its options, its rows, and the size and time of each input file."""
    output, digest = args.output.expanduser().resolve(), hashlib.sha256()
    for sample in samples:
        digest.update(sample.columns.to_json(orient="records").encode())
        for given in (path.resolve() for path in sample.files.values()):
            for file in sorted(given.rglob("*")) if given.is_dir() else [given]:
                ours = file.is_relative_to(output) and output.is_relative_to(given)
                if file.is_file() and not ours and not file.name.startswith("."):
                    digest.update(repr((str(file), file.stat().st_size, file.stat().st_mtime_ns)).encode())
    options = {name: value for name, value in vars(args).items() if name not in _FREE}
    return json.dumps({"version": __version__, "inputs": digest.hexdigest(), "options": options}, default=str, indent=1)
