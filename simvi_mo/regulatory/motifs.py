"""Count matrices of motifs: from JASPAR or from a file, and how alike they are."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd

from simvi_mo._utils.files import PathLike, read_lines
from simvi_mo.errors import InputError, not_found

PSEUDOCOUNT = 0.8
NEAR_IDENTICAL = 0.85
_MEME_SITES = 20  # what the format assumes without nsites
_LATEST_CORE_MOTIFS = """
    SELECT ID AS key, BASE_ID || '.' || VERSION AS id, NAME AS name, VAL AS taxon
    FROM MATRIX JOIN MATRIX_ANNOTATION USING (ID)
    WHERE COLLECTION = 'CORE' AND TAG = 'tax_group'
        AND (BASE_ID, VERSION) IN (SELECT BASE_ID, MAX(VERSION) FROM MATRIX GROUP BY BASE_ID)
    ORDER BY BASE_ID
"""


@dataclass(frozen=True, eq=False)
class Motif:
    """A transcription factor's position frequency matrix.

    Parameters
    ----------
    id
        The matrix id, which must be unique among the motifs of a scan.
    name
        The factor's name, with ``::`` between those of a dimer.
    counts
        Numbers of sites, of shape 4 × width with rows A, C, G, T. Probabilities are taken as 20 sites.

    Examples
    --------
    >>> motif = smo.tl.Motif("M1", "FOS::JUN", [[0, 0, 9], [0, 0, 0], [0, 9, 0], [9, 0, 0]])
    >>> motif.factors, motif.probabilities.shape
    (['FOS', 'JUN'], (4, 3))
    """

    id: str
    name: str
    counts: np.ndarray

    def __post_init__(self) -> None:
        counts = np.array(self.counts, np.float64)
        if counts.ndim != 2 or len(counts) != 4 or not counts.any() or not (np.isfinite(counts) & (counts >= 0)).all():
            raise InputError(f"Motif {self.id!r} needs four equally long rows (A, C, G, T) of non-negative counts.")
        if counts.sum(0).max() < 1.1:  # probabilities, which the pseudocount would swamp
            counts *= _MEME_SITES
        counts.flags.writeable = False
        object.__setattr__(self, "counts", counts)

    @property
    def probabilities(self) -> np.ndarray:
        """An array of 4 × width: each position's base frequencies, from 0 to 1, with a pseudocount of 0.8 sites."""
        return (self.counts + PSEUDOCOUNT / 4) / (self.counts.sum(0) + PSEUDOCOUNT)

    @property
    def factors(self) -> list[str]:
        """The gene names in a name such as ``FOS::JUN(var.2)``."""
        return re.sub(r"\(var\.\d+\)", "", self.name).split("::")


@cache
def jaspar_motifs(release: str | None, taxon: str) -> tuple[Motif, ...]:
    """Give the latest version of each CORE motif of a taxon, or of ``"all"``; by default from the newest release."""
    import pyjaspar

    release = str(release or max(pyjaspar.jaspar_releases))
    full_name = "JASPAR" + release.upper().removeprefix("JASPAR")
    if full_name not in pyjaspar.jaspar_releases:
        raise not_found(release, "the releases that pyjaspar bundles", pyjaspar.jaspar_releases)
    # Two queries, as fetch_motifs makes seven for each motif and takes seconds.
    with closing(pyjaspar.jaspardb(release=full_name).conn) as database:
        listed = pd.read_sql(_LATEST_CORE_MOTIFS, database)
        counts = pd.read_sql("SELECT ID AS key, val FROM MATRIX_DATA ORDER BY ID, row, col", database)
    if taxon.lower() not in (taxa := [*sorted(listed["taxon"].unique()), "all"]):
        raise not_found(taxon, f"the taxa of {full_name} CORE", taxa)
    listed = listed[(listed["taxon"] == taxon.lower()) | (taxon.lower() == "all")].drop_duplicates("id")
    values, rows = counts["val"].to_numpy(np.float64), counts.groupby("key").indices
    return tuple(Motif(row.id, row.name, values[rows[row.key]].reshape(4, -1)) for row in listed.itertuples())


def read_motifs(path: PathLike) -> list[Motif]:
    """Read a file in JASPAR's or MEME's text format."""
    # Kept over Bio.motifs, which in benchmarks/libraries.py is no faster, drops the last motif of a JASPAR file that
    # was cut short, and loses the names and exact probabilities of a MEME file.
    text = "".join(read_lines(path, "motif"))
    try:
        motifs = list(_meme_motifs(text) if re.search(r"^\s*MOTIF\s", text, re.MULTILINE) else _jaspar_motifs(text))
    except ValueError as error:
        raise InputError(f"{path} is not a JASPAR or MEME file of DNA motifs: {error}") from error
    if not motifs:
        raise InputError(f"{path} holds no motif. Each starts with '>ID NAME' (JASPAR) or 'MOTIF ID NAME' (MEME).")
    return motifs


def require_distinct(motifs: Sequence[Motif]) -> None:
    for identifier, count in Counter(motif.id for motif in motifs).items():
        if count > 1:
            raise InputError(f"{count} motifs have the id {identifier!r}. Give each its own.")


def _blocks(text: str, marker: str) -> Iterator[tuple[str, str, str]]:
    for block in re.split(rf"^[ \t]*{marker}", text, flags=re.MULTILINE)[1:]:
        header, _, body = block.partition("\n")
        identifier, *rest = header.split()
        yield identifier, rest[0] if rest else identifier, body


def _jaspar_motifs(text: str) -> Iterator[Motif]:
    for identifier, name, body in _blocks(text, ">"):
        rows = [re.sub(r"[\[\]|:]", " ", line).split() for line in body.splitlines() if line.strip()]
        if sorted(row[0].upper() for row in rows if row) == list("ACGT"):
            rows = [row[1:] for row in sorted(rows, key=lambda row: row[0].upper())]
        yield Motif(identifier, name, np.array(rows, np.float64))


def _meme_motifs(text: str) -> Iterator[Motif]:
    for identifier, name, body in _blocks(text, r"MOTIF\s"):
        matrix = re.search(r"letter-probability matrix:(.*)\n((?:\s*[\d.].*\n?)+)", body)
        if not matrix:
            raise ValueError(f"motif {identifier!r} has no letter-probability matrix.")
        stated = dict(re.findall(r"(\w+)\s*=\s*(\S+)", matrix[1]))
        rows = np.array([line.split() for line in matrix[2].splitlines() if line.strip()], np.float64)
        if len(rows) != int(stated.get("w", len(rows))):
            raise ValueError(f"motif {identifier!r} has {len(rows)} of its {stated['w']} positions.")
        yield Motif(identifier, name, rows.T * (float(stated.get("nsites", 0)) or _MEME_SITES))


def similarities(motifs: Sequence[Motif]) -> np.ndarray:
    """Give the cosine between each two logos at their best alignment on either strand; overhangs count against it."""
    width = max(motif.counts.shape[1] for motif in motifs)
    logos = np.zeros((2, len(motifs), width, 4), np.float32)
    for row, motif in enumerate(motifs):
        probabilities = motif.probabilities.T
        information = (probabilities * np.log2(4 * probabilities)).sum(1, keepdims=True)
        logo = (probabilities - 0.25) * np.sqrt(np.maximum(information, 0))
        logo /= max(float(np.linalg.norm(logo)), 1e-9)
        logos[:, row, : len(logo)] = logo, logo[::-1, ::-1]
    flat = logos.reshape(2, len(motifs), -1)
    best = np.zeros((len(motifs), len(motifs)), np.float32)
    for shift in range(0, 4 * width, 4):
        for one, other in ((0, 0), (0, 1), (1, 0)):
            np.maximum(best, flat[one, :, shift:] @ flat[other, :, : 4 * width - shift].T, out=best)
    return np.maximum(best, best.T)


def family_leaders(similarity: np.ndarray, ranking: np.ndarray) -> np.ndarray:
    """Give each motif the best-ranked motif that is near-identical to it and follows no other."""
    leaders = np.full(len(ranking), -1)
    for motif in ranking:
        if leaders[motif] < 0:
            leaders[(leaders < 0) & (similarity[motif] >= NEAR_IDENTICAL)] = motif
            leaders[motif] = motif
    return leaders
