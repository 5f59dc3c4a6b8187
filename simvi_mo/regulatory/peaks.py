"""Find where peaks lie, from their names or from columns, and match their contigs to those of a reference."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from simvi_mo.errors import InputError

# The contig is greedy, so it keeps its own underscores, hyphens and digits.
_NAME = r"^\s*(?P<contig>.+)[:_-](?P<start>\d[\d,]*)[:_-](?P<end>\d[\d,]*)\s*$"
_COLUMNS = {
    "contig": ("chrom", "chr", "chromosome", "seqnames", "seqname", "contig"),
    "start": ("start", "chromstart"),
    "end": ("end", "chromend", "stop"),
}
WRONG_BUILD = "Use the genome build and species that the peaks were called on (hg19 and hg38 differ, for instance)."


def named_as_peaks(names: pd.Index) -> bool:
    """Tell whether all names spell out coordinates."""
    return len(names) > 0 and all(re.match(_NAME, str(name)) for name in names)


def coordinate_columns(var: pd.DataFrame) -> dict[str, str] | None:
    """Name the columns that hold contig, start and end, if all three are there."""
    present = {str(column).lower(): column for column in var.columns}
    found = {role: next((present[name] for name in names if name in present), None) for role, names in _COLUMNS.items()}
    return None if None in found.values() else {role: str(column) for role, column in found.items()}


def locate_peaks(var: pd.DataFrame) -> pd.DataFrame:
    """Give ``contig``, ``start`` and ``end`` (zero-based, end excluded) under the peaks' own names.

    Coordinate columns are preferred to names, which may date from before a liftover.
    """
    if columns := coordinate_columns(var):
        parts = pd.DataFrame({role: var[column].astype(str).to_numpy() for role, column in columns.items()})
    else:
        parts = pd.Series(var.index.astype(str)).str.extract(_NAME)
    start, end = (pd.to_numeric(parts[key].str.replace(",", ""), errors="coerce") for key in ("start", "end"))
    unreadable = ~((start >= 0) & (end > start) & (end < 2**53)).to_numpy(bool, na_value=False)
    if unreadable.any():
        raise InputError(
            f"{unreadable.sum():,} of {len(var):,} features, such as {var.index[unreadable][0]!r}, have no valid "
            "coordinates. Keep only peaks, named like chr1:100-600, chr1-100-600 or chr1_100_600 with the end after "
            "the start, or give var the columns chrom, start and end."
        )
    located = {
        "contig": parts["contig"].to_numpy(object),
        "start": start.to_numpy(np.int64),
        "end": end.to_numpy(np.int64),
    }
    return pd.DataFrame(located, index=var.index)


def contig_key(name: str) -> str:
    """Give the spelling that UCSC's and Ensembl's names of one chromosome share."""
    key = name.lower().removeprefix("chr")
    return "mt" if key == "m" else key


def rows_by_contig(intervals: pd.DataFrame) -> dict[str, np.ndarray]:
    """Give the positions of the rows on each contig, under its `contig_key`."""
    keys = intervals["contig"].map(contig_key).to_numpy(object)
    return pd.Series(keys).groupby(keys).indices


def no_common_contig(peaks: pd.DataFrame, contigs: Iterable[str], source: object) -> InputError:
    ours, theirs = (", ".join(list(dict.fromkeys(names))[:3]) for names in (peaks["contig"], contigs))
    return InputError(f"The peaks ({ours}, ...) and {source} ({theirs}, ...) have no contig in common. {WRONG_BUILD}")
