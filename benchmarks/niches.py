"""Niches on cells, spots and a multiome, and their stability: python benchmarks/niches.py [STUDY ...] [--seeds 3]."""

import anndata as ad
import numpy as np
import pandas as pd
from common import QUIET, library_key, p22, real, run_studies, show, show_means, yardstick
from scipy.ndimage import gaussian_filter
from scipy.special import softmax
from sklearn.metrics import adjusted_rand_score

import simvi_mo as smo
from simvi_mo.data.graph import from_coordinates


def agreement(labels, found):
    known = labels.notna().to_numpy()
    return adjusted_rand_score(labels[known], found.cat.codes[known])


def regions(seeds):
    baseline = yardstick("regions")
    for name, modality in (baseline.MODALITY | {"st_liver": "rna"}).items():
        runs, chosen, whole = [], [], real(name)
        if name == "st_liver":  # one section's mean profile is anticorrelated with the others', as if misnamed
            whole = whole[whole.obs["section"] != "CN73_E2"]
        for seed in seeds:
            adata = whole.copy()
            smo.fit(adata, modality, library_key=library_key(adata), config=QUIET, seed=seed)
            found = smo.tl.niches(adata, adata.obs["region"].nunique())
            runs.append({"ari": agreement(adata.obs["region"], found), "scale": found.attrs["scale"]})
            chosen.append(smo.tl.niches(adata).nunique())
        pooled_pca = baseline.compare(whole, modality, 1)["hindsight"]
        show_means(runs, study="regions", data=name, chosen=chosen, pooled_pca=pooled_pca)


def patient(rng, profiles, name):
    """Give 22 × 22 spots with their own shares of six regions, and a batch effect of 25% on each gene."""
    fields = np.column_stack([gaussian_filter(rng.normal(size=(22, 22)), 2).ravel() for _ in profiles])
    weights = softmax(3 * (fields / fields.std() + rng.normal([1, 0.5, 0, 0, -0.5, -0.5], 1.2)), axis=1)
    shares = weights @ np.exp(profiles + rng.normal(0, 0.25, profiles.shape[1]))
    means = shares / shares.sum(1, keepdims=True) * rng.lognormal(6.3, 0.5, (len(shares), 1))
    obs = pd.DataFrame({"section": name, "region": weights.argmax(1)}, [f"{name}-{i}" for i in range(len(shares))])
    xy = np.indices((22, 22), float).reshape(2, -1).T
    return ad.AnnData(rng.poisson(rng.gamma(8, means / 8)).astype(np.float32), obs, obsm={"spatial": xy})


def patients(seeds):
    runs = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        profiles = rng.normal(size=300) + rng.normal(0, 0.6, (6, 300)) * (rng.random((6, 300)) < 0.3)
        adata = ad.concat([patient(rng, profiles, name) for name in "abcdefgh"])
        runs.append(yardstick("regions").compare(adata, "rna", 1))
    show_means(runs, study="eight simulated patients")


def multiome(seeds):
    runs = []
    for seed in seeds:
        mdata, plugins = p22()
        smo.fit(mdata, plugins, config=QUIET, seed=seed)
        found, calls = smo.tl.niches(mdata, 14), smo.spatial_effects(mdata, "atac").table["call"]
        runs.append({key: agreement(mdata["rna"].obs[key], found) for key in ("rna_cluster", "chromatin_cluster")})
        runs[-1] |= {"chosen": smo.tl.niches(mdata).nunique(), "responsive components": (calls == "response").sum()}
    show_means(runs, study="P22")


def flagged(seeds):
    """The second graph is squidpy's default for single cells: the six nearest."""
    adata = real("starmap_mpfc")
    sections = pd.factorize(adata.obs["section"])[0]
    adata.obsp["six"] = from_coordinates(np.array(adata.obsm["spatial"], float), sections, "knn", 6).graph
    for graph_key in (None, "six"):
        shares = []
        for seed in seeds:
            smo.fit(adata, library_key="section", graph_key=graph_key, config=QUIET, seed=seed)
            shares.append(round(smo.spatial_effects(adata, features=[0], seed=seed).flagged.mean(), 3))
        show(study="flagged cells", graph=graph_key, shares=shares)


if __name__ == "__main__":
    run_studies([regions, patients, multiome, flagged], 3)
