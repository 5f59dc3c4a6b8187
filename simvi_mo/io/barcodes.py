"""Match the rows of a table to cells."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from simvi_mo._utils.files import PathLike
from simvi_mo._utils.progress import logger
from simvi_mo.data.access import Data, obs_column, obs_keys
from simvi_mo.errors import InputError
from simvi_mo.io.tables import TextTable, find_column, read_text_table

_BARCODE_HEADERS = ["barcode", "barcodes", "cell_barcode", "cell_id", "cell", "EntityID", "name", "spot", "id", "cb"]


@dataclass(frozen=True)
class Join:
    """The rows that belong to cells, without their keys, and each cell's position among them or -1."""

    table: TextTable
    rows: np.ndarray
    n_unmatched_rows: int

    @property
    def n_unmatched_cells(self) -> int:
        return int((self.rows < 0).sum())

    def by_cell(self, values: pd.DataFrame, cells: pd.Index) -> pd.DataFrame:
        """Spread a converted `table` over the cells."""
        return values.reset_index(drop=True).reindex(self.rows).set_axis(cells)


def join_table(data: Data, path: PathLike, *, decimal: str | None = None, numeric: bool = False) -> pd.DataFrame:
    """Read a CSV or TSV table with a row for each cell, and put its rows in the order of the cells.

    Barcodes match with or without a trailing ``-1``. Where they repeat, a column that the table shares with ``obs``,
    such as the section, tells them apart.

    Parameters
    ----------
    data
        The cells. It is not changed.
    path
        A file that `read_table` can read.
    decimal
        As for `read_table`.
    numeric
        Whether a value that is not a number is an error.

    Returns
    -------
    The other columns, indexed by ``data.obs_names``, with NaN for cells that the table lacks.
    """
    join = match_rows(data, read_text_table(path))
    if join.n_unmatched_cells or join.n_unmatched_rows:
        message = "%s has no row for %d cells, and %d rows for no cell."
        logger.warning(message, path, join.n_unmatched_cells, join.n_unmatched_rows)
    return join.by_cell(join.table.typed(decimal, list(join.table.values) if numeric else ()), data.obs_names)


def match_rows(data: Data, table: TextTable, barcode_column: str | None = None) -> Join:
    """Find each cell's row."""
    values = table.values.drop_duplicates()
    if values.empty:
        raise InputError(f"{table.source} has no rows under its header. Give a table with a row for each cell.")
    column, cells = _best_key(data, values, [barcode_column] if barcode_column else None, table.source)
    barcodes, keys = _text(values[column]), [column]
    if data.obs_names.isin([column, f"{column}-1"]).any():
        raise InputError(f"{table.source} starts with the cell {column!r}. Add a header row, such as 'barcode,x,y'.")

    if _shared(_trimmed(cells), _trimmed(barcodes)) > _shared(cells, barcodes):
        _refuse_lost_suffixes(cells, barcodes, table.source)
        cells, barcodes = _trimmed(cells), _trimmed(barcodes)
    values, barcodes = values[barcodes.isin(cells)], barcodes[barcodes.isin(cells)]
    n_unmatched_rows = len(table.values.drop_duplicates()) - len(values)
    if cells.has_duplicates or barcodes.has_duplicates:
        section, cells, barcodes = _tell_apart(data, cells, values.drop(columns=column), barcodes, table.source)
        keys.append(section)
        known = barcodes.isin(cells)
        values, barcodes, n_unmatched_rows = values[known], barcodes[known], n_unmatched_rows + int((~known).sum())
    keys += [name for name in values if _numbers_the_rows(table.values[name])]
    return Join(table.subset(values.drop(columns=keys)), barcodes.get_indexer(cells), n_unmatched_rows)


def _best_key(data: Data, values: pd.DataFrame, columns: Sequence[str] | None, source: str) -> tuple[str, pd.Index]:
    """Choose the barcode column, and what it refers to: the cells' names, or an identifier in ``obs``."""
    named = columns or [found for name in _BARCODE_HEADERS if (found := find_column(values, name)) is not None]
    names = _text(data.obs_names)
    options = [(column, names) for column in named]
    options += [
        (column, _text(obs_column(data, key))) for column in named for key in obs_keys(data) if _alike(key, column)
    ]
    # Row numbers or measurements can equal numeric cell names by chance, so they count only where nothing else can.
    options += [
        (column, names)
        for position, column in enumerate(values)
        if column not in named and not columns and ((position == 0 and not named) or not _is_numeric(values[column]))
    ]
    shared = [_shared(_trimmed(cells), _trimmed(_text(values[column]))) for column, cells in options]
    if not any(shared):
        examples = list(_text(values[options[0][0]])[:2])
        raise InputError(
            f"No barcode in {source} (such as {examples}) is among the cells (such as {list(names[:2])}). "
            "Check that the files are from one sample, and use the same prefixes and suffixes in both."
        )
    return options[int(np.argmax(shared))]


def _tell_apart(
    data: Data, cells: pd.Index, values: pd.DataFrame, barcodes: pd.Index, source: str
) -> tuple[str, pd.Index, pd.Index]:
    """Extend repeated barcodes with a column that both sides have."""
    for column, key in ((column, key) for column in values for key in obs_keys(data) if _alike(key, column)):
        long_cells, long_barcodes = cells + "\t" + _text(obs_column(data, key)), barcodes + "\t" + _text(values[column])
        if long_cells.is_unique and long_barcodes.is_unique and _shared(long_cells, long_barcodes):
            return column, long_cells, long_barcodes
    repeating, where = (barcodes, source) if barcodes.has_duplicates else (cells, "the data")
    raise InputError(
        f"The barcode {repeating[repeating.duplicated()][0]!r} occurs more than once in {where}, so {source} cannot be "
        "matched to the cells. Keep one row per cell, or give the table the obs column that names each cell's section."
    )


def _refuse_lost_suffixes(cells: pd.Index, barcodes: pd.Index, source: str) -> None:
    """Where samples are told apart by -1, -2 and so on, a bare barcode need not belong to the first."""
    for bare, suffixed in ((barcodes, cells), (cells, barcodes)):
        later = suffixed[suffixed.str.fullmatch(r".+-\d+")]
        later = later[~later.isin(bare) & ~_trimmed(later).isin(bare)]
        clashing = later[later.str.replace(r"(-\d+)+$", "", regex=True).isin(bare)]
        if len(clashing):
            raise InputError(
                f"Barcodes such as {clashing[0]!r} come from several samples, but only one of {source} and the data "
                "has their suffixes. Keep the suffixes in both."
            )


def _numbers_the_rows(column: pd.Series) -> bool:
    """Recognise the index that pandas and R write without a header."""
    return str(column.name).startswith("Unnamed: ") and bool(_text(column).str.fullmatch(r"\d+").all())


def _alike(key: str, column: str) -> bool:
    return find_column([key], column) is not None


def _is_numeric(column: pd.Series) -> bool:
    return bool(_text(column.dropna().head(100)).str.fullmatch(r"[-+\d.,eE]+").all())


def _text(values: pd.Series | pd.Index) -> pd.Index:
    return pd.Index(values.astype("string[pyarrow]").fillna("").to_numpy(object), dtype=object)


def _trimmed(barcodes: pd.Index) -> pd.Index:
    return barcodes.str.removesuffix("-1")


def _shared(cells: pd.Index, barcodes: pd.Index) -> int:
    return int(cells.isin(barcodes).sum())
