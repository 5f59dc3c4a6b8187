"""Measure our Adam beside torch's, and our motif readers beside Biopython's.

    python benchmarks/libraries.py [adam] [motif_files] [damaged_jaspar]

Ours are worth keeping only while they win here.
"""

import tempfile
import time
from pathlib import Path
from timeit import repeat

import numpy as np
from common import QUIET, run_studies, show, show_means
from speed import apart

import simvi_mo as smo
from simvi_mo.regulatory.motifs import Motif, read_motifs

N_STEPS = 200  # the shortest default schedule


def _time_optimiser(path, name):
    """Time all that a fit asks of its optimiser, with the first import and the clipping of the gradient."""
    import torch

    from simvi_mo.vae.adam import Adam

    network = smo.load(path).network
    gradients = [torch.randn_like(parameter) for parameter in network.parameters()]
    start = time.perf_counter()
    optimiser = Adam(network, 0) if name == "ours" else torch.optim.Adam(network.parameters(), fused=True)
    ready = time.perf_counter()
    for step in range(N_STEPS):
        for parameter, gradient in zip(network.parameters(), gradients, strict=True):
            parameter.grad = gradient
        if name == "ours":
            flat = optimiser.gradient()
            flat *= 100 / max(float(flat.norm()), 100)
            optimiser.step(flat, 1e-3, step)
        else:
            torch.nn.utils.clip_grad_norm_(network.parameters(), 100)
            optimiser.step()
    return {"setup_s": ready - start, "steps_s": time.perf_counter() - ready}


def adam(seeds):
    for n_genes in (300, 4000):
        with tempfile.TemporaryDirectory() as folder:
            mdata = smo.datasets.simulate(1000, n_genes, 0, n_proteins=0)
            smo.fit(mdata, config=QUIET | {"epochs": 1}).save(path := Path(folder) / "model")
            for name in ("ours", "torch, fused"):
                show_means([apart(_time_optimiser, path, name) for _ in seeds], genes=n_genes, optimiser=name)


def _as_jaspar(motifs):
    for motif in motifs:
        yield f">{motif.id}\t{motif.name}"
        yield from (f"{base} [ {' '.join(map(str, row))} ]" for base, row in zip("ACGT", motif.counts, strict=True))


def _as_meme(motifs):
    yield "MEME version 4\n\nALPHABET= ACGT\n\nstrands: + -\n"
    yield "Background letter frequencies\nA 0.25 C 0.25 G 0.25 T 0.25"
    for motif in motifs:
        yield f"\nMOTIF {motif.id} {motif.name}"
        yield f"letter-probability matrix: alength= 4 w= {motif.counts.shape[1]} nsites= 20 E= 0"
        yield from (" ".join(f"{share:.6f}" for share in column / column.sum()) for column in motif.counts.T)


def read_with_biopython(path):
    from Bio import motifs

    with path.open(encoding="utf-8-sig") as lines:
        found = motifs.parse(lines, path.suffix[1:])
    return [Motif(getattr(m, "matrix_id", m.name), m.name, [m.counts[base] for base in "ACGT"]) for m in found]


READERS = {"ours": read_motifs, "Biopython": read_with_biopython}


def damaged_jaspar(seeds):
    """Give the motifs read from a file of three that lacks one row, or the refusal."""
    lines = list(_as_jaspar(smo.tl.load_motifs()[:3]))
    with tempfile.TemporaryDirectory() as folder:
        for where, lost in {"last motif": 14, "middle motif": 9}.items():
            (path := Path(folder) / "motifs.jaspar").write_text("\n".join(lines[:lost] + lines[lost + 1 :]))
            for name, read in READERS.items():
                try:
                    show(row_lost_in=where, reader=name, read=[motif.id for motif in read(path)])
                except Exception as error:
                    show(row_lost_in=where, reader=name, refused=type(error).__name__)


def motif_files(seeds):
    """Read all of JASPAR's vertebrate motifs from each format, and count the names and matrices that come back."""
    motifs = smo.tl.load_motifs()
    with tempfile.TemporaryDirectory() as folder:
        for form, write in {"jaspar": _as_jaspar, "minimal": _as_meme}.items():
            (path := Path(folder) / f"motifs.{form}").write_text("\n".join(write(motifs)) + "\n")
            for name, read in READERS.items():
                pairs = list(zip(read(path), motifs, strict=True))
                shares = [[m.counts / m.counts.sum(0) for m in pair] for pair in pairs]
                show(
                    format=form,
                    reader=name,
                    motifs=len(motifs),
                    seconds=min(repeat(lambda: read(path), number=1, repeat=len(seeds))),  # noqa: B023
                    names_kept=sum(found.name == motif.name for found, motif in pairs),
                    matrices_kept=sum(np.allclose(*pair, atol=1e-4) for pair in shares),
                )


if __name__ == "__main__":
    run_studies([adam, motif_files, damaged_jaspar], default_seeds=5)
