"""A reference genome for simulated peaks."""

import warnings
from contextlib import closing
from pathlib import Path

import numpy as np
from anndata import AnnData
from mudata import MuData

from simvi_mo._utils.files import PathLike, atomic_write
from simvi_mo.data.features import named_as_peaks
from simvi_mo.errors import InputError
from simvi_mo.regulatory.peaks import locate_peaks

_BASES = np.frombuffer(b"ACGT", np.uint8)
_BLOCK, _LINE = 1000, 100


def simulate_genome(mdata: MuData | AnnData, path: PathLike, motif: str = "MA0139.1", *, seed: int = 0) -> Path:
    """Write a FASTA file for simulated peaks, with a motif in those that the ``chromatin`` cause opens.

    The rest is random sequence whose GC content varies from peak to peak.

    Parameters
    ----------
    mdata
        What `simulate` returned, or its ``atac`` modality.
    path
        The file to write.
    motif
        A JASPAR matrix id; CTCF by default. Each site is drawn from the matrix and lies on a random strand.
    seed
        Fixes the sequence.

    Returns
    -------
    The path of the file.

    Examples
    --------
    >>> smo.datasets.simulate_genome(mdata, "genome.fa").name
    'genome.fa'
    """
    atac = mdata.mod.get("atac") if isinstance(mdata, MuData) else mdata
    if atac is None or not named_as_peaks(atac.var_names) or "true_cause" not in atac.var:
        raise InputError("These data hold no simulated peaks. Pass the result of simulate() with n_peaks above 0.")
    peaks = locate_peaks(atac.var)
    peaks["planted"] = ((atac.var["true_cause"] == "chromatin") & (atac.var["true_slope"] > 0)).to_numpy()
    frequencies = _base_frequencies(motif)

    rng = np.random.default_rng(seed)
    with atomic_write(path) as partial, partial.open("wb") as fasta:
        for chromosome, its_peaks in peaks.groupby("contig", sort=False):
            sequence = _background(rng, its_peaks["end"].max() // _BLOCK + 1)
            for start, end in its_peaks.loc[its_peaks["planted"], ["start", "end"]].to_numpy():
                site = rng.multinomial(1, frequencies).argmax(1)
                at = rng.integers(start + 1, end - len(site))
                sequence[at : at + len(site)] = site if rng.random() < 0.5 else 3 - site[::-1]
            lines = np.pad(_BASES[sequence].reshape(-1, _LINE), ((0, 0), (0, 1)), constant_values=ord("\n"))
            fasta.write(f">{chromosome}\n".encode() + lines.tobytes())
    return Path(path)


def _background(rng: np.random.Generator, n_blocks: int) -> np.ndarray:
    """Draw indices into ACGT."""
    is_gc = rng.random((n_blocks, _BLOCK), np.float32) < rng.uniform(0.35, 0.6, (n_blocks, 1))
    base = is_gc.astype(np.uint8).ravel()
    return np.where(rng.integers(2, size=len(base), dtype=bool), base, 3 - base)


def _base_frequencies(motif: str) -> np.ndarray:
    from pyjaspar import jaspardb

    database = jaspardb()
    with closing(database.conn), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Failed to fetch")  # the error below says so
        found = database.fetch_motif_by_id(motif)
    if found is None:
        raise InputError(f"{motif!r} is not a JASPAR matrix id. Give one such as 'MA0139.1'.")
    # Squared, so that nearly every site is strong enough for a scan to find.
    weights = np.array([found.counts[base] for base in "ACGT"], np.float64).T ** 2
    return weights / weights.sum(1, keepdims=True)
