"""A sheet of samples, each row of which names one input."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import pandas as pd

from simvi_mo._utils.files import PathLike
from simvi_mo.data.access import SAMPLE, Data, coordinates, has_obsm
from simvi_mo.errors import InputError, not_found
from simvi_mo.io.joining import Contents, Panel, join, require_room
from simvi_mo.io.reading import read
from simvi_mo.io.tables import find_column, read_text_table

#: The columns that name files, by the argument of `read` that each one is.
_FILE_COLUMNS = {"path": "path", "coordinates": "coordinates_path", "labels": "labels_path"}
_LISTED_FAULTS = 10


@dataclass(frozen=True, eq=False)
class Sample:
    """One row of a sheet."""

    name: str
    #: By the argument of `read`.
    files: dict[str, Path]
    #: A table with this one row, of the columns for obs.
    columns: pd.DataFrame
    line: int

    def read(self, **options: Any) -> Data:
        options |= self.files
        return read(**options)

    @contextmanager
    def named_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"Line {self.line}, sample {self.name!r}: {error}") from error


def read_samples(
    sheet: PathLike,
    *,
    coordinate_columns: Sequence[str] | None = None,
    decimal: str | None = None,
    markers: Sequence[str] | None = None,
    bin_size: int | None = None,
) -> Data:
    """Read the samples of a study, and join them in memory. ``simvi-mo run --samples`` takes studies of any size.

    Parameters
    ----------
    sheet
        A CSV or TSV table with a row per sample. ``sample`` names it. ``path`` is any input of `read`, relative to the
        sheet. The optional ``coordinates_path`` and ``labels_path`` name its tables. Other columns go to ``obs``.
    coordinate_columns, decimal, markers, bin_size
        As in `read`, for every sample.

    Returns
    -------
    An AnnData, or a MuData if any sample is one. Cells are named ``sample_barcode``.

    ``obs["sample"]`` : category
        The libraries, which `fit` takes unless it is given a `library_key`.
    ``var["measured_in_all"]`` : bool
        False for a feature that some sample's panel lacks, where its values are NaN. It is tested in the other samples,
        and does not train the model.

    Examples
    --------
    >>> import pandas as pd
    >>> for seed in (1, 2):
    ...     smo.io.write(smo.datasets.simulate(100, 30, 0, n_proteins=0, seed=seed)["rna"], f"{seed}.h5ad")
    >>> smo.io.write_table(pd.DataFrame({"sample": ["A", "B"], "path": ["1.h5ad", "2.h5ad"]}), "samples.csv")
    >>> list(smo.io.read_samples("samples.csv").obs_names[[0, -1]])
    ['A_cell0', 'B_cell99']
    """
    samples = read_sheet(sheet, decimal)
    options = {"coordinate_columns": coordinate_columns, "decimal": decimal, "markers": markers, "bin_size": bin_size}
    parts, contents, faults = [], {}, []
    for sample in samples:
        try:
            with sample.named_errors():
                parts.append((sample.columns, data := sample.read(**options)))
        except InputError as error:
            faults.append(str(error))
        else:
            contents[sample.name] = Contents.of(data)
            require_room(sum(each.n_stored for each in contents.values()))
    require_no_faults(sheet, faults)
    # Unless all keep their positions in some other slot.
    if any(has_obsm(data, "spatial") for _, data in parts):
        for sample, (_, data) in zip(samples, parts, strict=True):
            with sample.named_errors():
                require_positions(data, "spatial")
    panel = Panel.of(contents)
    require_room(sum(each.n_stored + panel.n_unmeasured(each) for each in contents.values()))
    return join(parts, panel)


def read_sheet(sheet: PathLike, decimal: str | None = None) -> list[Sample]:
    """Read the rows, and check all that can be without opening their files."""
    sheet = Path(sheet).expanduser().absolute()
    table = read_text_table(sheet, decimal)
    found = {name: find_column(table.values, name) for name in (SAMPLE, *_FILE_COLUMNS.values())}
    for name in (name for name in (SAMPLE, "path") if found[name] is None):
        raise not_found(name, f"the columns of {sheet}", table.values, "A sheet needs the columns sample and path.")
    if table.values.empty:
        raise InputError(f"{sheet} has no rows. Give each sample one, with its name and path.")
    own = {name: _as_text(table.values[column]) for name, column in found.items() if column is not None}
    columns = table.subset(table.values.drop(columns=[found[name] for name in own])).typed()
    columns.insert(0, SAMPLE, own[SAMPLE])

    samples, faults, seen = [], [], dict[object, int]()
    for line, name in own[SAMPLE].items():
        texts = {argument: own[column][line] for argument, column in _FILE_COLUMNS.items() if column in own}
        files = {argument: _located(text, sheet.parent) for argument, text in texts.items() if text}
        if not name or "path" not in files:
            faults.append(f"Line {line} has no {'path' if name else 'sample'}. Fill it in, or delete the row.")
            continue
        for what, value in (("name", name), ("path", files["path"].resolve())):
            if (first := seen.setdefault(value, line)) != line:
                faults.append(f"Line {line}, sample {name!r}: line {first} has the same {what}. List each sample once.")
        for file in (file for file in files.values() if not file.exists()):
            faults.append(f"Line {line}, sample {name!r}: there is no {file}. Give paths relative to the sheet.")
        samples.append(Sample(name, files, columns.loc[[line]], line))
    require_no_faults(sheet, faults)
    return samples


def require_positions(data: Data, spatial_key: str) -> None:
    if not has_obsm(data, spatial_key) or np.isnan(coordinates(data, spatial_key)).all():
        raise InputError(
            f"No cell has a position in obsm[{spatial_key!r}]. Name a table of them in the sheet's column "
            "coordinates_path, their obs columns with coordinate_columns (--coordinate-columns), or their slot with "
            "--spatial-key."
        )


def require_no_faults(sheet: PathLike, faults: list[str]) -> None:
    if faults:
        more = [f"And {len(faults) - _LISTED_FAULTS} more."] * (len(faults) > _LISTED_FAULTS)
        raise InputError("\n".join([f"{sheet} cannot be used.", *faults[:_LISTED_FAULTS], *more]))


def _as_text(column: pd.Series) -> pd.Series:
    """An empty cell turns a column of whole numbers into floats."""
    spelt = column.convert_dtypes().astype("string").fillna("").str.normalize("NFC")
    return pd.Series(spelt.to_numpy(object), column.index)


def _located(text: str, folder: Path) -> Path:
    """A sheet that was made on Windows may part its folders by backslashes."""
    path = folder / Path(text).expanduser()
    return path if path.exists() else folder / Path(PureWindowsPath(text).as_posix()).expanduser()
