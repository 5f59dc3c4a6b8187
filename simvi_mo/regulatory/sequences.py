"""Cut the sequences of peaks from a FASTA file, in one pass and without writing an index beside it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import methodcaller

import numpy as np
import pandas as pd

from simvi_mo._utils.files import PathLike, read_lines
from simvi_mo._utils.progress import logger, progress
from simvi_mo.errors import InputError
from simvi_mo.regulatory.peaks import WRONG_BUILD, contig_key, no_common_contig, rows_by_contig

UNKNOWN = 4
_CODES = bytes("ACGT".index(chr(byte).upper()) if chr(byte) in "ACGTacgt" else UNKNOWN for byte in range(256))


@dataclass(frozen=True)
class Sequences:
    """Sequences laid end to end: A, C, G and T as 0 to 3 in either case, and any other letter as `UNKNOWN`."""

    bases: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_text(cls, texts: Sequence[str]) -> "Sequences":
        bases = np.frombuffer("".join(texts).encode("ascii", "replace").translate(_CODES), np.uint8)
        return cls(bases, np.cumsum([0, *map(len, texts)]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def composition(self) -> tuple[np.ndarray, np.ndarray]:
        """Give each sequence's GC share (NaN if it has no known base) and its number of known bases."""
        counts = np.array([np.bincount(part, minlength=5) for part in np.split(self.bases, self.offsets[1:-1])])
        known = counts[:, :UNKNOWN].sum(1)
        return (counts[:, 1] + counts[:, 2]) / np.where(known > 0, known, np.nan), known


def peak_sequences(peaks: pd.DataFrame, genome: PathLike) -> Sequences:
    """Read the sequence of each located peak. A peak on a contig that the file lacks gets an empty one."""
    wanted = rows_by_contig(peaks)
    starts, ends = peaks["start"].to_numpy(), peaks["end"].to_numpy()
    texts = [""] * len(peaks)
    seen: dict[str, str] = {}
    for name, lines in progress(_records(genome), "Reading contigs"):
        key = contig_key(name)
        if key in wanted:
            if key in seen:
                raise InputError(f"{genome} holds one contig twice, as {seen[key]!r} and {name!r}. Keep one of them.")
            rows, contig = wanted[key], "".join(map(str.strip, lines))
            if len(beyond := rows[ends[rows] > len(contig)]):
                raise InputError(
                    f"{len(beyond):,} peaks, such as {peaks.index[beyond[0]]!r}, run past the end of {name}, which has "
                    f"{len(contig):,} bases in {genome}. {WRONG_BUILD}"
                )
            for row in rows:
                texts[row] = contig[starts[row] : ends[row]]
        seen[key] = name
    if not any(texts):
        raise no_common_contig(peaks, seen.values(), genome)
    if n_absent := texts.count(""):
        example = peaks["contig"].iloc[texts.index("")]
        logger.warning(f"Skipped {n_absent:,} of {len(peaks):,} peaks on contigs, such as {example}, not in {genome}.")
    return Sequences.from_text(texts)


def _records(genome: PathLike) -> Iterator[tuple[str, Iterator[str]]]:
    name = None
    for is_header, lines in groupby(read_lines(genome, "FASTA"), methodcaller("startswith", ">")):
        if is_header:
            name = "".join(list(lines)[-1][1:].split()[:1])
        elif name is not None:
            yield name, lines
        elif any(line.strip() for line in lines):
            break
    if name is None:
        raise InputError(f"{genome} is not a FASTA file: it does not begin with a line like '>chr1'. Give the genome.")
