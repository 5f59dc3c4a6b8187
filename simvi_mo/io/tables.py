"""CSV and TSV tables, as people and spreadsheets save them."""

import csv
import gzip
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from simvi_mo._utils.files import PathLike, atomic_write
from simvi_mo.errors import InputError

_SEPARATORS = "\t;,"  # the earlier wins a tie, as commas also occur inside numbers
_SAMPLED_ROWS = 200
_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"]
_FORMULA_START = r"\s*[=+\-@]"
_GROUP_MARKS = {".": ", '’\u202f", ",": ". '’\u202f"}
_NUMBER = {
    mark: rf"([+\-−]?((\d+|[1-9]\d{{0,2}}([{groups}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?|[+-]?[Ii]nf)"
    for mark, groups in _GROUP_MARKS.items()
}
_IDENTIFIER = r"(0\d+|\d{19,})"  # a number would lose its leading zeros or last digits


def read_table(path: PathLike, *, decimal: str | None = None) -> pd.DataFrame:
    """Read a CSV or TSV file, which may be gzipped.

    The separator may be a comma, a semicolon or a tab. Title lines above the header, blank rows and columns, spaces
    around values and the ``TYPE`` row of Single Cell Portal files are skipped. Use `find_column` to look up a header
    whatever its case.

    Parameters
    ----------
    path
        A UTF-8 file, with or without a byte-order mark.
    decimal
        ``"."`` or ``","``. Needed only where the file does not show whether ``1,234`` is about one or a thousand.

    Returns
    -------
    The rows under the header. Columns that hold only numbers are numeric, and the others are text.
    """
    return read_text_table(path).typed(decimal).reset_index(drop=True)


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
    """
    if index is None:
        index = frame.index.name is not None or not isinstance(frame.index, pd.RangeIndex)
    safe = frame.copy(deep=False)
    for position, dtype in enumerate(frame.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            safe.isetitem(position, frame.iloc[:, position].astype(object).map(_as_text))
    for axis in ("index", "columns"):
        names = [_as_text(name) for name in getattr(frame, axis).names]
        safe = safe.rename(_as_text, axis=axis).rename_axis(names, axis=axis)
    with atomic_write(path) as partial:
        # CRLF, so that a bare carriage return inside a value is quoted and cannot start a row.
        safe.to_csv(partial, sep="\t" if ".tsv" in Path(path).suffixes else ",", index=index, lineterminator="\r\n")


def find_column(columns: Iterable[Any], *names: str) -> Any | None:
    """Give the column that is spelt like the earliest of `names`, ignoring case, punctuation and bracketed units."""
    columns = list(columns)
    for name in names:
        alike = [column for column in columns if column == name] or [
            column for column in columns if _plain(column) == _plain(name)
        ]
        if len(alike) > 1:
            raise InputError(f"The columns {alike[0]!r} and {alike[1]!r} could both be {name!r}. Rename one of them.")
        if alike:
            return alike[0]
    return None


@dataclass(frozen=True)
class TextTable:
    """A table's values as they are spelt, indexed by line number."""

    values: pd.DataFrame
    source: str
    separator: str = ","

    def subset(self, values: pd.DataFrame) -> "TextTable":
        return replace(self, values=values)

    def typed(self, decimal: str | None = None, numeric: Sequence[str] = ()) -> pd.DataFrame:
        """Convert the columns that hold only numbers. Those in `numeric` must be among them."""
        if decimal not in (None, *_NUMBER):
            raise InputError(f"decimal is {decimal!r}. Give '.' or ','.")
        text = {name: column.dropna() for name, column in self.values.items() if column.dtype == "string"}
        marks = {
            name: [mark for mark in decimal or _NUMBER if _all_match(column, _NUMBER[mark])]
            for name, column in text.items()
        }
        proven = {possible[0] for possible in marks.values() if len(possible) == 1}
        converted = {}
        for name, column in text.items():
            if name in numeric and not marks[name]:
                raise self._not_a_number(name, column, decimal)
            if marks[name] and (name in numeric or not column.str.fullmatch(_IDENTIFIER).any()):
                mark = marks[name][0] if len(marks[name]) == 1 else self._settle_decimal(name, column, proven)
                converted[name] = _numbers(column, mark)
            else:
                converted[name] = pd.Series(column.str.normalize("NFC").to_numpy(object), column.index)
        return pd.DataFrame({name: converted.get(name, self.values[name]) for name in self.values}, self.values.index)

    def _settle_decimal(self, name: str, column: pd.Series, proven: set[str]) -> str:
        """Choose for a column that reads both ways: by the other columns, or by the separator's usual partner."""
        if len(proven) == 1:
            return next(iter(proven))
        usual, unusual = ",." if self.separator == ";" else ".,"
        doubtful = column[column.str.contains(unusual, regex=False)]
        if len(doubtful):
            raise InputError(
                f"{self.source}, line {doubtful.index[0]}: in {doubtful.iloc[0]!r} (column {name!r}), {unusual!r} "
                "could mark decimals or thousands. Save the table with plain numbers, or pass decimal='.' or ','."
            )
        return usual

    def _not_a_number(self, name: str, column: pd.Series, decimal: str | None) -> InputError:
        odd = min((column[~column.str.fullmatch(_NUMBER[mark])] for mark in decimal or _NUMBER), key=len)
        return InputError(
            f"{self.source}, line {odd.index[0]}: {odd.iloc[0]!r} in column {name!r} is not a number like the rest. "
            "Write plain numbers with one kind of decimal mark, and leave unknown values empty."
        )


def read_text_table(path: PathLike, names: Sequence[str] | None = None) -> TextTable:
    """Read a table without interpreting its values. `names` stand in for a header that the format lacks."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"There is no table at {path}. Give the path of a CSV or TSV file.")
    try:
        with _open(path) as file:
            separator, sample = _sample_rows(list(islice(file, _SAMPLED_ROWS)))
            if not sample:
                raise InputError(f"{path} is empty. Give a table with a header and a row for each entry.")
            header_line, header = (0, list(names)) if names else _find_header(sample, path)
            file.seek(0)
            values = pd.read_csv(
                file,
                sep=separator,
                skiprows=header_line,
                names=range(max(len(header), *map(len, sample.values()))),
                dtype="string[pyarrow]",
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except (OSError, EOFError, csv.Error, pd.errors.ParserError) as error:
        raise InputError(
            f"Cannot read {path} as a table: {str(error).strip()}. Correct it or save it again."
        ) from error
    values.index += header_line + 1
    return TextTable(_name_columns(_tidy(values), header, path), str(path), separator)


def _open(path: Path) -> IO[str]:
    opener: Any = gzip.open if path.suffix == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig")


def _sample_rows(lines: list[str]) -> tuple[str, dict[int, list[str]]]:
    """Choose the separator that gives the most rows one width, and give the non-blank rows by line number."""

    def split(separator: str) -> dict[int, list[str]]:
        rows = (
            [value.strip() for value in row] for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)
        )
        return {line: row for line, row in enumerate(rows, 1) if any(row)}

    def regularity(separator: str) -> int:
        return max(Counter(len(row) for row in split(separator).values() if len(row) > 1).values(), default=0)

    separator = max(_SEPARATORS, key=regularity)
    return separator, split(separator)


def _find_header(rows: dict[int, list[str]], path: Path) -> tuple[int, list[str]]:
    """Take the first row that names every well-filled column. The first column, often an index, needs no name."""
    filled = Counter(position for row in rows.values() for position, value in enumerate(row) if value)
    used = sorted(position for position, count in filled.items() if count >= len(rows) / 2) or [0]
    above: list[str] = []
    for line, row in rows.items():
        if not all(position < len(row) and row[position] for position in used[1:] or used):
            above = row
            continue
        if not any(re.fullmatch(pattern, value) for value in row for pattern in _NUMBER.values()):
            return line, row
        if all(above) and len(above) == len(row) - 1:  # R writes no header above row names
            return line - 1, ["", *above]
        if sum(map(bool, above)) > 1:
            raise _too_many_values(path, line)
        return line, row
    raise InputError(f"{path} has no row that names all of its columns. Add a header.")


def _tidy(values: pd.DataFrame) -> pd.DataFrame:
    values = values.apply(lambda column: column.str.replace("\u00a0", " ").str.strip())
    values = values.apply(lambda column: column.str.replace(f"^'({_FORMULA_START})", r"\1", regex=True))
    values = values.mask(values.isin(_MISSING)).dropna(how="all")
    first_row = values.iloc[:1].stack().dropna().str.lower().tolist()
    is_type_row = first_row[:1] == ["type"] and set(first_row[1:]) <= {"numeric", "group"}
    return values.iloc[int(is_type_row) :]


def _name_columns(values: pd.DataFrame, header: list[str], path: Path) -> pd.DataFrame:
    header = [re.sub(f"^'(?={_FORMULA_START})", "", name) for name in header]
    if len(overflow := values.iloc[:, len(header) :].dropna(how="all")):
        raise _too_many_values(path, overflow.index[0])
    kept = [position for position, name in enumerate(header) if name or values[position].notna().any()]
    names = pd.Index([header[position] or f"Unnamed: {position}" for position in kept])
    if names.has_duplicates:
        raise InputError(
            f"The header of {path} has {names[names.duplicated()][0]!r} twice. Give each column its own name."
        )
    return values[kept].set_axis(names, axis=1)


def _too_many_values(path: Path, line: int) -> InputError:
    return InputError(
        f"{path}, line {line}: the row has more values than the header has names. "
        "Name every column, and put quotes around values that contain the separator."
    )


def _all_match(column: pd.Series, pattern: str) -> bool:
    return bool(column.str.fullmatch(pattern).all())


def _numbers(column: pd.Series, decimal: str) -> pd.Series:
    plain = column.str.replace(f"[{_GROUP_MARKS[decimal]}+]", "", regex=True)
    plain = plain.str.replace(decimal, ".", regex=False).str.replace("−", "-", regex=False)
    whole = len(plain) and _all_match(plain, r"-?\d{1,18}")
    return plain.astype("int64[pyarrow]" if whole else "float64[pyarrow]").astype(np.int64 if whole else np.float64)


def _plain(name: Any) -> str:
    return re.sub(r"\(.*\)|\[.*\]|[\W_]", "", str(name)).casefold()


def _as_text(value: Any) -> Any:
    is_formula = isinstance(value, str) and re.match(_FORMULA_START, value) and not re.fullmatch(r"-[\d.]+", value)
    return f"'{value}" if is_formula else value
