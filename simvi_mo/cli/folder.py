"""The folder of results: checked before the slow work, and changed only once every new file is complete."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from simvi_mo._utils.files import atomic_write
from simvi_mo.errors import InputError

REPORT, CELLS, MODEL, MANIFEST = "report.html", "cells.csv", "model.safetensors", "simvi_mo_files.json"
ANNOTATED = ("annotated.h5ad", "annotated.h5mu")
_RESULT_NAME = re.compile(
    r"report\.html|model\.safetensors|simvi_mo_files\.json|annotated(\.\d{3,})?\.h5(ad|mu)|simulated\.(h5mu|fa)"
    r"|(cells(\.\d{3,})?|bundles|peaks|motifs|genes|links)\.csv|effects_.*\.(csv|safetensors)|report_\w+\.svg",
    re.IGNORECASE,
)


class ResultFolder:
    """Refuses at once a folder that cannot be written, or where an input or an earlier result would be lost.

    `writes` names the model and the annotated data, if the command writes them.
    """

    def __init__(self, path: Path, inputs: Iterable[Path | None], writes: Iterable[str], *, overwrite: bool) -> None:
        self.path, self.overwrite = path.expanduser(), overwrite
        nearest = next(each for each in (self.path, *self.path.parents) if each.exists() or each.is_symlink())
        try:
            TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise InputError(f"Cannot write in {nearest} ({error.strerror}). Give another folder with -o.") from error
        present = self._results_present()
        for source in (each.expanduser() for each in inputs if each):
            if source.exists() and any(each.exists() and source.samefile(each) for each in (self.path, *present)):
                raise InputError(
                    f"Results in {self.path} could replace the input {source}. Give another folder with -o."
                )
        for folder in filter(Path.is_dir, present):
            raise InputError(f"{folder} is a folder, but a result has that name. Give another folder with -o.")
        if obstacle := self._obstacle({REPORT, CELLS, *writes}):
            raise InputError(f"{obstacle}. Give another folder with -o.")
        if present and not overwrite:
            raise InputError(
                f"{self.path} already holds {present[0].name}. Give another folder with -o, or pass --overwrite."
            )

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a hidden folder, whose files take the place of the earlier results if the block succeeds."""
        self.path.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial-", dir=self.path) as scratch:
            staged = Path(scratch) / "results"
            staged.mkdir()
            yield staged
            names = sorted(file.name for file in staged.iterdir())
            _list_files(staged, names)
            appeared = not self.overwrite and self._results_present()
            if (
                obstacle := f"Other results appeared in {self.path} meanwhile"
                if appeared
                else self._obstacle(set(names))
            ):
                kept = staged.rename(self.path / Path(scratch).name.replace(".partial", "results"))
                raise InputError(f"{obstacle}, so these are in {kept}.")
            outdated = self._written_earlier()
            # Listed first, so that a kill between the renames leaves no file of ours that passes for the user's.
            _list_files(self.path, sorted({*names, *(file.name for file in outdated)}))
            for name in names:
                (staged / name).replace(self.path / name)
            for file in outdated:
                if file.name.lower() not in map(str.lower, names):
                    file.unlink()
            (staged / MANIFEST).replace(self.path / MANIFEST)

    def _obstacle(self, names: set[str]) -> str | None:
        """Say what writing these files would lose, even with --overwrite."""
        earlier, names = self._written_earlier(), set(map(str.lower, names))
        for file in self._results_present():
            if file not in earlier and file.name.lower() in names:
                return f"{file} was not written by an earlier run, and a result has its name"
            replaced = any(name.partition(".")[0] == file.stem for name in names)
            if file in earlier and file.name in (MODEL, *ANNOTATED) and not replaced:
                return f"{self.path} holds the {file.name} of another command, which this one would not write again"
        return None

    def _results_present(self) -> list[Path]:
        return sorted(file for file in self.path.glob("*") if _RESULT_NAME.fullmatch(file.name))

    def _written_earlier(self) -> list[Path]:
        """List the last run's files. One of the user's own is not among them, even if it is named like a result."""
        try:
            listed = json.loads((self.path / MANIFEST).read_text())
        except (FileNotFoundError, ValueError):
            return []
        return [file for file in self._results_present() if file.name in listed]


def _list_files(folder: Path, names: list[str]) -> None:
    with atomic_write(folder / MANIFEST) as manifest:
        manifest.write_text(json.dumps(names, indent=1))
