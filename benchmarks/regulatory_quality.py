"""Check differential peaks, motif enrichment and deviations against known truth and against pychromvar.

    SIMVI_MO_YARDSTICK=... SIMVI_MO_DATA=... python benchmarks/regulatory_quality.py [STUDY ...] [--cells N] ...

Studies: motifs, depth, null_states, replication, deviations (which needs ``pip install pychromvar``).
"""

import argparse
import json
import os
import sys
import tempfile
import warnings
from itertools import product
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from mudata import MuData
from sklearn.cluster import KMeans

import simvi_mo as smo
from simvi_mo._utils.clustering import leiden

RELEASE = "JASPAR2020"
PLANTED = {"CTCF": "MA0139.1", "SOX10": "MA0442.2", "MITF": "MA0620.3", "IRF1": "MA0050.2", "TEAD1": "MA0090.3"}
LINEAGES = {
    "B": ["16_Pre.B", "17_B"],
    "T": ["19_CD8.N", "20_CD4.N1", "21_CD4.N2", "22_CD4.M", "23_CD8.EM", "24_CD8.CM"],
    "monocyte": ["11_CD14.Mono.1", "12_CD14.Mono.2"],
    "NK": ["25_NK"],
}


def real_data(name):
    return ad.read_h5ad(Path(os.environ["SIMVI_MO_DATA"]) / name)


def simulated(options, seed, strength):
    from tissue import tissue

    modalities = tissue(options.cells, options.genes, options.peaks, seed=seed, strength=strength)
    mdata = MuData(modalities)
    mdata.obs["cell_type"], mdata.obsm["spatial"] = (
        modalities["rna"].obs["cell_type"],
        modalities["rna"].obsm["spatial"],
    )
    return mdata


def fitted(options, seed, strength):
    mdata = simulated(options, seed, strength)
    smo.fit(mdata, seed=seed, config=smo.Config(progress=False))
    return mdata


def write_genome(path, atac, motif, seed):
    """Plant `motif` in the peaks that the chromatin cause opens. With None they differ in GC alone."""
    import genome

    chosen = atac.var_names[(atac.var["true_cause"] == 3) & (atac.var["true_slope"] > 0)]
    counts = np.ones((4, 1)) if motif is None else smo.tl.motif_counts(motif, release=RELEASE).to_numpy().T
    genome.write_genome(path, atac.var_names, set(chosen), counts, seed)
    return chosen


def kmeans(values, n_clusters):
    return KMeans(n_clusters, n_init=3, random_state=0).fit_predict(np.asarray(values))


def label(mdata, cells, clusters):
    """Write clusters as users do: a plain column, with no record of where it came from."""
    mdata.obs["mine"] = pd.Series(clusters.astype(str), mdata.obs_names[cells]).astype("category")


def called(table):
    return table["qval"] < 0.05


def motifs(options, folder):
    """From raw counts to ranked motifs, by `regulatory_workflow` and by a user's own k-means of the effects."""
    path = folder / "genome.fa"
    for seed in range(options.seeds):
        mdata = fitted(options, seed, 0.4)
        effects = smo.spatial_effects(mdata, "atac:X_lsi")
        cause = pd.Series(mdata["atac"].obsm["true_causes"][:, 1], mdata.obs_names)
        label(mdata, slice(None), kmeans(effects.values(), 4))
        exposed = cause.groupby(mdata.obs["mine"], observed=True).mean().idxmax()
        peaks = smo.tl.differential(mdata, "atac", groupby="mine", group=exposed)
        opened = peaks.index[called(peaks) & (peaks["log2fc"] > 0)]
        for at, (name, motif) in enumerate([*PLANTED.items(), ("GC alone", None)]):
            chosen = write_genome(path, mdata["atac"], motif, 10 * seed + at)
            found = smo.tl.regulatory_workflow(mdata, effects, genome=path, release=RELEASE)
            state = cause.groupby(found.states, observed=True).mean().idxmax()
            tables = {
                "workflow": found.motifs[found.motifs["group"] == state].set_index("motif"),
                "own_states": smo.tl.motif_enrichment(mdata, opened, genome=path, release=RELEASE),
                "true_peaks": smo.tl.motif_enrichment(mdata, chosen, genome=path, release=RELEASE),
            }
            if motif is None:
                figures = {f"called_{route}": int(called(table).sum()) for route, table in tables.items()}
                figures["called_in_any_state"] = found.motifs["motif"][called(found.motifs)].nunique()
            else:
                figures = {f"rank_{route}": int(table.index.get_loc(motif)) + 1 for route, table in tables.items()}
                figures["qval_workflow"] = tables["workflow"].loc[motif, "qval"]
            yield {"seed": seed, "planted": name, **figures}
        responsive = mdata["atac"].var["is_spatial"]
        yield {"seed": seed, "called": called(peaks).sum(), "false_share": 1 - responsive[called(peaks)].mean()}


def depth(options, folder):
    """Thin the counts of random cells, and compare those cells with the rest."""
    sources = {"simulated": simulated(options, 0, 0)["atac"], "bone marrow": real_data("scatac_bonemarrow.h5ad")}
    for (source, adata), kept, share, binary in product(sources.items(), (0.5, 0.2), (0.5, 0.05), (False, True)):
        rng, counts = np.random.default_rng(0), adata.X.tocsr(copy=True)
        shallow = rng.random(adata.n_obs) < share
        counts.data = rng.binomial(counts.data.astype(int), np.repeat(np.where(shallow, kept, 1), counts.getnnz(1)))
        thinned = ad.AnnData((counts > 0 if binary else counts).astype(np.float32))
        thinned.obs["shallow"] = shallow
        table = smo.tl.differential(thinned, groupby="shallow", group=True)
        yield {"data": source, "kept": kept, "cells": share, "binary": binary, "called": called(table).mean()}


def largest_called_share(mdata, groupby, **options):
    groups = mdata.obs[groupby].value_counts().loc[lambda sizes: sizes >= 20].index[:8]
    return max(called(smo.tl.differential(mdata, "atac", groupby=groupby, group=g, **options)).mean() for g in groups)


def null_states(options, folder):
    """Give the largest share of peaks called for any state, where nothing responds to space."""
    for seed in range(options.seeds):
        mdata = fitted(options, seed, 0)
        effects = smo.spatial_effects(mdata, "atac:X_lsi")
        values, figures = effects.values().to_numpy(), {}
        scopes = {"all cells": np.ones(mdata.n_obs, bool), "one type": (mdata.obs["cell_type"] == "0").to_numpy()}
        for scope, cells in scopes.items():
            smo.tl.states(mdata, effects, cells=cells)
            figures[f"tl.states, {scope}"] = largest_called_share(mdata, "state")
            own = {f"k-means {k}": kmeans(values[cells], k) for k in (2, 4, 8)}
            for method, clusters in (own | {"Leiden": leiden(values[cells], 0.3, seed)}).items():
                label(mdata, cells, clusters)
                figures[f"{method} of effects, {scope}"] = largest_called_share(mdata, "mine")
        yield {"seed": seed, "data": "tissue", **figures}

        # Cell types and programs are real differences, so clusters of the LSI are null only in one population.
        atac, rng = mdata["atac"], np.random.default_rng(seed)
        means = np.outer(atac.X.sum(1), atac.X.sum(0)) / atac.X.sum()
        uniform = ad.AnnData(rng.poisson(rng.gamma(5, means / 5)).astype(np.float32), atac.obs[[]], atac.var[[]])
        plugin = smo.modality("atac")
        plugin.fit(uniform, seed)
        lsi = plugin.lsi(uniform)[:, 1:]
        own = {f"k-means {k}": kmeans(lsi, k) for k in (2, 4)} | {"Leiden": leiden(lsi[:, :30], 1, seed)}
        for stored, (method, clusters) in product((False, True), own.items()):
            uniform.obsm = {"X_lsi": lsi} if stored else {}
            label(uniform, slice(None), clusters)
            figures = {"called": largest_called_share(uniform, "mine")}
            figures["called_by_t_test"] = largest_called_share(uniform, "mine", method="t-test")
            yield {"seed": seed, "data": "one population", "clusters": f"{method} of LSI", "stored": stored, **figures}

        label(mdata, slice(None), kmeans(atac.obsm["X_lsi"][:, 1:10], 8))
        for groupby in ("cell_type", "mine"):
            default, unguarded = (
                sum(
                    called(smo.tl.differential(mdata, "atac", groupby=groupby, group=group, **guards)).sum()
                    for group in mdata.obs[groupby].unique()
                )
                for guards in ({}, {"adjust_identity": False, "check_noise": False})
            )
            labels = "true cell types" if groupby == "cell_type" else "cell types clustered from the LSI"
            yield {"seed": seed, "labels": labels, "markers": default, "markers_without_guards": unguarded}


def replication(options, folder):
    """A peak replicates if the other sample gives it p < 0.05 in the same direction."""
    adata = real_data("scatac_bonemarrow.h5ad")
    samples = list(adata.obs["sample"].unique())
    for group, reference in (("B", "T"), ("monocyte", "T"), ("monocyte", "B"), ("NK", "T")):
        sides = {"groupby": "cell_type", "group": LINEAGES[group], "reference": LINEAGES[reference]}
        tables = {sample: smo.tl.differential(adata, cells={"sample": sample}, **sides) for sample in samples}
        for sample, other in (samples, samples[::-1]):
            first = tables[sample][called(tables[sample])]
            second = tables[other].loc[first.index]
            same_sign = first["log2fc"] * second["log2fc"] > 0
            yield {
                "lineages": f"{group} vs {reference}",
                "found_in": sample,
                "called": len(first),
                "same_sign": same_sign.mean(),
                "replicated": (same_sign & (second["pval"] < 0.05)).mean(),
            }


def deviations(options, folder):
    import pychromvar

    mini, atac = real_data("chromvar_mini.h5ad"), simulated(options, 0, 0.4)["atac"][:1000].copy()
    write_genome(folder / "genome.fa", atac, PLANTED["CTCF"], 0)
    matches = smo.tl.scan_motifs(atac, folder / "genome.fa", motifs=smo.tl.load_motifs(release=RELEASE)[::5])
    atac.var["gc"], atac.varm["motif_match"] = matches.peaks["gc"], matches.hits.toarray()
    for name, adata in {"chromvar_mini": mini, "simulated": atac}.items():
        adata = adata[:, adata.X.getnnz(0) > 0].copy()
        ours = smo.tl.motif_deviations(adata, matches="motif_match").to_numpy()
        peer = ad.AnnData(adata.X.toarray().astype(np.float32), var=adata.var.assign(gc_bias=adata.var["gc"]))
        peer.varm["motif_match"] = np.asarray(adata.varm["motif_match"], np.uint8)
        peer.uns["motif_name"] = [str(column) for column in range(ours.shape[1])]
        pychromvar.get_bg_peaks(peer, n_jobs=1)
        theirs, known = pychromvar.compute_deviations(peer, n_jobs=1).X, np.isfinite(ours).all(0)
        ours, theirs = ours[:, known], theirs[:, known]
        by_motif = [np.corrcoef(one, other)[0, 1] for one, other in zip(ours.T, theirs.T, strict=True)]
        overall = np.corrcoef(ours.ravel(), theirs.ravel())[0, 1]
        yield {"data": name, "motifs": known.sum(), "correlation": overall, "median_by_motif": np.median(by_motif)}


STUDIES = {study.__name__: study for study in (motifs, depth, null_states, replication, deviations)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", nargs="*", help="by default all")
    for name, default in {"cells": 6000, "genes": 300, "peaks": 4000, "seeds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    sys.path.insert(0, os.environ["SIMVI_MO_YARDSTICK"])
    warnings.simplefilter("ignore", FutureWarning)
    with tempfile.TemporaryDirectory() as folder:
        for name in options.studies or STUDIES:
            for row in STUDIES[name](options, Path(folder)):
                row = {key: value.item() if isinstance(value, np.generic) else value for key, value in row.items()}
                row = {key: float(f"{value:.3g}") if isinstance(value, float) else value for key, value in row.items()}
                print(json.dumps({"study": name, **row}), flush=True)


if __name__ == "__main__":
    main()
