"""Match the rows of a table to cells."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from simvi_mo._utils.files import PathLike
from simvi_mo._utils.progress import logger
from simvi_mo.data.access import Data, obs_column, obs_keys
from simvi_mo.errors import InputError
from simvi_mo.io.tables import TextTable, find_column, read_text_table

_NAME_HEADERS = ["barcode", "barcodes", "cell_barcode", "cb"]
ID_HEADERS = [*_NAME_HEADERS, "cell_id", "cell", "EntityID", "Object ID", "Object", "instance_id", "name", "spot", "id"]


@dataclass(frozen=True, eq=False)
class _Key:
    """A column of the table, and what it may refer to: an obs column or, for None, the cells' names."""

    column: str
    obs_key: str | None
    barcodes: pd.Index
    cells: pd.Index

    def __str__(self) -> str:
        return f"its column {self.column!r} against " + (
            f"obs[{self.obs_key!r}]" if self.obs_key else "the cells' names"
        )

    @cached_property
    def n_shared(self) -> int:
        return _shared(_trimmed(self.cells), _trimmed(self.barcodes))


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
    A DataFrame of the file's other columns, indexed by ``data.obs_names``, with NaN for cells that the file lacks.

    Examples
    --------
    >>> import pandas as pd
    >>> smo.io.write_table(pd.DataFrame({"barcode": mdata.obs_names[::-1], "area": range(800)}), "cells.csv")
    >>> smo.io.join_table(mdata, "cells.csv")["area"].head(2).tolist()
    [799, 798]
    """
    join = match_rows(data, read_text_table(path, decimal))
    if join.n_unmatched_cells or join.n_unmatched_rows:
        message = "%s has no row for %d cells, and %d rows for no cell."
        logger.warning(message, path, join.n_unmatched_cells, join.n_unmatched_rows)
    return join.by_cell(join.table.typed(list(join.table.values) if numeric else ()), data.obs_names)


def match_rows(data: Data, table: TextTable, barcode_column: str | None = None) -> Join:
    """Find each cell's row, by every key that could be meant. They must agree."""
    if table.values.empty:
        raise InputError(f"{table.source} has no rows under its header. Give a table with a row for each cell.")
    joins, errors = {}, []
    for key in _likely_keys(data, table, barcode_column):
        try:
            joins[key] = _join(data, table, key)
        except InputError as error:
            errors.append(error)
    if not joins:
        raise errors[0]
    lines = {key: np.append(join.table.values.index, -1)[join.rows] for key, join in joins.items()}
    best, *others = joins
    for other in others:
        if (differs := (lines[best] != lines[other]) & (np.minimum(lines[best], lines[other]) >= 0)).any():
            raise InputError(
                f"{table.source} gives the cell {data.obs_names[differs][0]!r} one row by {best}, and another by "
                f"{other}. Keep one column of identifiers in it. Name that 'barcode' for the cells' names, or else "
                "like the obs column that it refers to."
            )
    return joins[best]


def _likely_keys(data: Data, table: TextTable, barcode_column: str | None) -> list[_Key]:
    """Give the keys that match at least half as many cells as the best, which comes first."""
    values, names = table.values, as_text(data.obs_names)
    found = (find_column(values, name) for name in ID_HEADERS)
    named = [barcode_column] if barcode_column else [column for column in found if column is not None]
    # anndata numbers the rows if they have no names, and such numbers are no identifiers.
    numbered = all(map(str.isdecimal, names))
    pairs: list[tuple[str, str | None]] = []
    for column in named:
        holders = [key for key in obs_keys(data) if _alike(key, column)]
        if not (numbered and holders) or _alike(str(data.obs_names.name), column):
            pairs.append((column, None))
        if numbered and not (holders or barcode_column or find_column([column], *_NAME_HEADERS)):
            holders = [key for key in obs_keys(data) if find_column([key], *ID_HEADERS)]
        pairs += [(column, key) for key in holders]
    if not barcode_column:
        # Row numbers or measurements can equal numeric names by chance, so they count only where nothing else can.
        words = [name for name, column in values.select_dtypes("string").items() if not _is_numeric(column)]
        unnamed = dict.fromkeys([*values.columns[: not named], *words])
        pairs += [(column, None) for column in unnamed if column not in named]
    keys = [
        _Key(column, key, as_text(values[column]), as_text(obs_column(data, key)) if key else names)
        for column, key in pairs
    ]
    if not (most := max(key.n_shared for key in keys)):
        raise InputError(
            f"No barcode in {table.source} (such as {list(keys[0].barcodes[:2])}) is among the cells (such as "
            f"{list(keys[0].cells[:2])}). Check that the files are from one sample, and use the same prefixes and "
            "suffixes in both."
        )
    likely = sorted((key for key in keys if key.n_shared >= most / 2), key=lambda key: -key.n_shared)
    # Another column of barcodes, such as each cell's nearest neighbour, is no rival to a named one.
    return [key for key in likely if key.column in named] or likely


def _join(data: Data, table: TextTable, key: _Key) -> Join:
    values, cells, barcodes, used = table.values, key.cells, key.barcodes, [key.column]
    if data.obs_names.isin([key.column, f"{key.column}-1"]).any():
        raise InputError(
            f"{table.source} starts with the cell {key.column!r}. Add a header row, such as 'barcode,x,y'."
        )
    if barcodes.has_duplicates:
        distinct = ~values.duplicated().to_numpy()
        values, barcodes = values[distinct], barcodes[distinct]
    n_rows = len(values)
    if key.n_shared > _shared(cells, barcodes):
        _refuse_lost_suffixes(cells, barcodes, table.source)
        cells, barcodes = _trimmed(cells), _trimmed(barcodes)
    _refuse_other_origin(cells, barcodes, table.source)
    values, barcodes = values[known := barcodes.isin(cells)], barcodes[known]
    if cells.has_duplicates or barcodes.has_duplicates:
        section, cells, barcodes = _tell_apart(data, cells, values.drop(columns=used), barcodes, table.source)
        used.append(section)
        values, barcodes = values[known := barcodes.isin(cells)], barcodes[known]
    used += [name for name in values if str(name).startswith("Unnamed: ") and _numbers_the_rows(table.values[name])]
    return Join(table.subset(values.drop(columns=used)), barcodes.get_indexer(cells), n_rows - len(values))


def _tell_apart(
    data: Data, cells: pd.Index, values: pd.DataFrame, barcodes: pd.Index, source: str
) -> tuple[str, pd.Index, pd.Index]:
    """Extend repeated barcodes with a column that both sides have."""
    for column, key in ((column, key) for column in values for key in obs_keys(data) if _alike(key, column)):
        long_cells, long_barcodes = (
            cells + "\t" + as_text(obs_column(data, key)),
            barcodes + "\t" + as_text(values[column]),
        )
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


def _refuse_other_origin(cells: pd.Index, barcodes: pd.Index, source: str) -> None:
    """Numbers from 0 and numbers from 1 match in all but one row, each with its neighbour's."""
    if len(cells) == len(barcodes) > 1 and _shared(cells, barcodes) == len(cells) - 1:
        (only_cell,), only_rows = cells[~cells.isin(barcodes)], barcodes[~barcodes.isin(cells)]
        if {only_cell, *only_rows} == {"0", str(len(cells))}:
            raise InputError(
                f"Of {source} and the data, one numbers the cells from 0 and the other from 1. Number the table's "
                f"rows as the cells are, from {int(only_cell != '0')}."
            )


def _numbers_the_rows(column: pd.Series) -> bool:
    """Recognise the index that pandas and R write without a header."""
    return bool(as_text(column).str.fullmatch(r"\d+").all())


def _alike(key: str, column: str) -> bool:
    return find_column([key], column) is not None


def _is_numeric(column: pd.Series) -> bool:
    return bool(as_text(column.dropna().head(100)).str.fullmatch(r"[-+\d.,eE]+").all())


def as_text(values: pd.Series | pd.Index) -> pd.Index:
    if values.dtype.kind == "f" and (values.dropna() % 1 == 0).all():  # whole numbers with gaps
        values = values.astype("Int64")
    return pd.Index(values.astype("string[pyarrow]").fillna("").to_numpy(object), dtype=object)


def _trimmed(barcodes: pd.Index) -> pd.Index:
    return barcodes.str.removesuffix("-1")


def _shared(cells: pd.Index, barcodes: pd.Index) -> int:
    return int(cells.isin(barcodes).sum())
