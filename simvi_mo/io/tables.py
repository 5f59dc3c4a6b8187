"""CSV and TSV tables, as people and spreadsheets save them."""

import csv
import gzip
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from simvi_mo._utils.files import PathLike, atomic_write
from simvi_mo.errors import InputError
from simvi_mo.io.dialect import GROUP_MARKS, MISSING, NUMBER, Dialect, too_many_values

_FORMULA_START = r"\s*[=+\-@]"
_STARTS_FORMULA = re.compile(_FORMULA_START).match
_IDENTIFIER = r"(0\d+|\d{19,})"  # a number would lose its leading zeros or last digits


def read_table(path: PathLike, *, decimal: str | None = None) -> pd.DataFrame:
    """Read a CSV or TSV file, which may be gzipped.

    The separator may be a comma, a semicolon, a tab or R's space. Title lines above the header, blank rows and
    columns, spaces around values and the ``TYPE`` row of Single Cell Portal files are skipped.

    Parameters
    ----------
    path
        A UTF-8 file, with or without a byte-order mark.
    decimal
        ``"."`` or ``","``. Needed only where the file does not show whether ``1,234`` is about one or a thousand.

    Returns
    -------
    A DataFrame of the rows under the header. Columns that hold only numbers are numeric, and the others are text.

    Examples
    --------
    >>> with open("areas.csv", "w") as file:
    ...     print("cell;area", file=file)
    ...     print("a;1,5", file=file)
    >>> smo.io.read_table("areas.csv").to_dict("list")
    {'cell': ['a'], 'area': [1.5]}
    """
    return read_text_table(path, decimal).typed().reset_index(drop=True)


def write_table(frame: pd.DataFrame, path: PathLike, *, index: bool | None = None) -> None:
    """Write a CSV file, or a TSV file for a ``.tsv`` name, that replaces `path` only once it is complete.

    Text that a spreadsheet would run as a formula gets a leading apostrophe, which `read_table` removes.

    Parameters
    ----------
    frame
        The table. It is not changed.
    path
        The file to write.
    index
        Whether to write the index. By default it is left out if it only numbers the rows.

    Examples
    --------
    >>> smo.io.write_table(fx.by_type, "rna_by_type.csv")
    """
    if index is None:
        index = frame.index.name is not None or not isinstance(frame.index, pd.RangeIndex)
    safe = frame.copy(deep=False)
    for position, dtype in enumerate(frame.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            column = frame.iloc[:, position]
            # A categorical maps each category once.
            safe.isetitem(
                position, (column if dtype == "category" else column.astype(object)).map(_as_text, na_action="ignore")
            )
    for axis in ("index", "columns"):
        names = [_as_text(name) for name in getattr(frame, axis).names]
        safe = safe.rename(_as_text, axis=axis).rename_axis(names, axis=axis)
    with atomic_write(path) as partial:
        # CRLF, so that a bare carriage return inside a value is quoted and cannot start a row.
        safe.to_csv(partial, sep="\t" if ".tsv" in Path(path).suffixes else ",", index=index, lineterminator="\r\n")


def find_column(columns: Iterable[Any], *names: str) -> Any | None:
    """Give the column that is spelt like the earliest of `names`, ignoring case, punctuation and bracketed units."""
    columns = list(columns)
    spellings = [_plain(column) for column in columns]
    for name, wanted in zip(names, map(_plain, names), strict=True):
        alike = (
            [name] if name in columns else [c for c, plain in zip(columns, spellings, strict=True) if plain == wanted]
        )
        if len(alike) > 1:
            raise InputError(f"The columns {alike[0]!r} and {alike[1]!r} could both be {name!r}. Rename one of them.")
        if alike:
            return alike[0]
    return None


@dataclass(frozen=True)
class TextTable:
    """A table indexed by line number. Columns of ordinary numbers are parsed, and the others are as they are spelt."""

    values: pd.DataFrame
    source: str
    separator: str = ","
    #: The decimal mark, if the user gave one.
    decimal: str | None = None
    #: The marks that the first rows prove.
    proven: frozenset[str] = frozenset()

    def subset(self, values: pd.DataFrame) -> "TextTable":
        return replace(self, values=values)

    def typed(self, numeric: Sequence[str] = ()) -> pd.DataFrame:
        """Convert the text columns that hold only numbers. Those in `numeric` must be among them."""
        text = {name: column.dropna() for name, column in self.values.select_dtypes("string").items()}
        marks = {
            name: [mark for mark in self.decimal or NUMBER if _all_match(column, NUMBER[mark])]
            for name, column in text.items()
        }
        proven = self.proven | {possible[0] for possible in marks.values() if len(possible) == 1}
        converted = {}
        for name, column in text.items():
            if name in numeric and not marks[name]:
                raise self._not_a_number(name, column)
            if marks[name] and (name in numeric or not column.str.fullmatch(_IDENTIFIER).any()):
                mark = marks[name][0] if len(marks[name]) == 1 else self._settle_decimal(name, column, proven)
                converted[name] = _numbers(column, mark)
            else:
                converted[name] = pd.Series(column.str.normalize("NFC").to_numpy(object), column.index)
        return _with_columns(self.values, converted)

    def _settle_decimal(self, name: str, column: pd.Series, proven: frozenset[str]) -> str:
        """Choose for a column that reads both ways: by the other columns, or by the separator's usual partner."""
        mark = _likeliest_mark(proven, self.separator)
        doubtful = column[column.str.contains(other := ".,".replace(mark, ""), regex=False)]
        if len(proven) != 1 and len(doubtful):
            raise InputError(
                f"{self.source}, line {doubtful.index[0]}: in {doubtful.iloc[0]!r} (column {name!r}), {other!r} could "
                "mark decimals or thousands. Save the table with plain numbers, or pass decimal='.' or ',' (--decimal)."
            )
        return mark

    def _not_a_number(self, name: str, column: pd.Series) -> InputError:
        odd = min((column[~column.str.fullmatch(NUMBER[mark])] for mark in self.decimal or NUMBER), key=len)
        return InputError(
            f"{self.source}, line {odd.index[0]}: {odd.iloc[0]!r} in column {name!r} is not a number like the rest. "
            "Write plain numbers with one kind of decimal mark, and leave unknown values empty."
        )


def read_text_table(path: PathLike, decimal: str | None = None, names: Sequence[str] | None = None) -> TextTable:
    """Read a table, leaving as text what could be read in several ways. `names` stand in for a missing header."""
    path = Path(path).expanduser()
    if decimal not in (None, *NUMBER):
        raise InputError(f"decimal is {decimal!r}. Give '.' or ','.")
    if not path.is_file():
        raise InputError(f"There is no table at {path}. Give the path of a CSV or TSV file.")
    try:
        with _open(path) as file:
            dialect = Dialect.of(file, path, names)
            proven, positions = frozenset(dialect.proven_marks()), range(len(dialect.columns))
            mark = decimal or _likeliest_mark(proven, dialect.separator)
            file.seek(0)
            values = pd.read_csv(
                file,
                sep=dialect.separator,
                decimal=mark,
                skiprows=dialect.header_line,
                names=positions,
                dtype=dict.fromkeys(set(positions) - dialect.plain_columns(mark), "string[pyarrow]"),
                na_values=MISSING,
                keep_default_na=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,  # one stray word then makes its whole column text
            )
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except (OSError, EOFError, csv.Error, pd.errors.ParserError) as error:
        raise InputError(
            f"Cannot read {path} as a table: {str(error).strip()}. Correct it or save it again."
        ) from error
    values.index += dialect.header_line + 1
    return TextTable(
        _name_columns(_tidy(values, dialect), dialect.header, path), str(path), dialect.separator, decimal, proven
    )


def _likeliest_mark(proven: frozenset[str], separator: str) -> str:
    return next(iter(proven)) if len(proven) == 1 else "," if separator == ";" else "."


def _open(path: Path) -> IO[str]:
    opener: Any = gzip.open if path.suffix == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig")


def _tidy(values: pd.DataFrame, dialect: Dialect) -> pd.DataFrame:
    """Strip the text, and drop the rows that are no data."""
    text = {}
    for position, column in values.select_dtypes(exclude="number").items():
        column = column.astype("string[pyarrow]").str.replace("\u00a0", " ").str.strip()
        column = column.str.replace(f"^'({_FORMULA_START})", r"\1", regex=True)
        text[position] = column.mask(column.isin(MISSING))
    values = _with_columns(values, text)
    if (blank := values.isna().all(axis=1)).any():
        values = values[~blank]
        # The blank rows alone made these columns floats.
        whole = [
            position
            for position, column in values.select_dtypes("float").items()
            if "".join(dialect.columns[position]).replace("-", "").isdigit() and (column.to_numpy() % 1 == 0).all()
        ]
        values = _with_columns(values, dict(values[whole].astype(np.int64).items()))
    first_row = [str(value).lower() for value in values.iloc[:1].to_numpy().ravel() if pd.notna(value)]
    is_type_row = first_row[:1] == ["type"] and set(first_row[1:]) <= {"numeric", "group"}
    return values.iloc[int(is_type_row) :]


def _with_columns(values: pd.DataFrame, columns: dict[Any, pd.Series]) -> pd.DataFrame:
    """Replace some columns, and keep the many others in one block, as pandas is slow over thousands."""
    others = values.drop(columns=list(columns)).copy()
    return pd.concat([others, pd.DataFrame(columns, values.index)], axis=1)[values.columns]


def _name_columns(values: pd.DataFrame, header: list[str], path: Path) -> pd.DataFrame:
    header = [re.sub(f"^'(?={_FORMULA_START})", "", name) for name in header]
    if len(overflow := values.iloc[:, len(header) :].dropna(how="all")):
        raise too_many_values(path, overflow.index[0])
    kept = [position for position, name in enumerate(header) if name or values[position].notna().any()]
    names = pd.Index([header[position] or f"Unnamed: {position}" for position in kept])
    if names.has_duplicates:
        raise InputError(
            f"The header of {path} has {names[names.duplicated()][0]!r} twice. Give each column its own name."
        )
    return values[kept].set_axis(names, axis=1)


def _all_match(column: pd.Series, pattern: str) -> bool:
    return bool(column.str.fullmatch(pattern).all())


def _numbers(column: pd.Series, decimal: str) -> pd.Series:
    plain = column.str.replace(f"[{GROUP_MARKS[decimal]}+]", "", regex=True)
    plain = plain.str.replace(decimal, ".", regex=False).str.replace("−", "-", regex=False)
    whole = len(plain) and _all_match(plain, r"-?\d{1,18}")
    return plain.astype("int64[pyarrow]" if whole else "float64[pyarrow]").astype(np.int64 if whole else np.float64)


@lru_cache(2**16)
def _plain(name: Any) -> str:
    return re.sub(r"\(.*\)|\[.*\]|[\W_]", "", str(name)).casefold()


def _as_text(value: Any) -> Any:
    is_formula = isinstance(value, str) and _STARTS_FORMULA(value) and not re.fullmatch(r"-[\d.]+", value)
    return f"'{value}" if is_formula else value
