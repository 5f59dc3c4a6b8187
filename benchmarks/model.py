"""Joint fits, mapping and LSI: python benchmarks/model.py [STUDY ...] [--seeds 3]."""

import anndata as ad
import numpy as np
from common import QUIET, join, real, run_studies, show, show_means, tissue, yardstick
from scipy import sparse
from sklearn.neighbors import KNeighborsClassifier

import simvi_mo as smo

scores = yardstick("scores")


def all_causes(mdata):
    return np.hstack([mdata["rna"].obsm["true_causes"], mdata["atac"].obsm["true_causes"][:, 1:]])


def recovery(mdata, causes, seed, **options):
    model = smo.fit(mdata, config=QUIET, seed=seed, **options)
    spatial, leak = (scores.cause_r2(mdata.obsm[slot], causes) for slot in ("X_spatial", "X_intrinsic"))
    types = scores.label_scores(mdata.obsm["X_intrinsic"], mdata.obs["cell_type"])
    found = {"cause_r2": spatial.mean(), "last_cause_r2": spatial[-1], "leak": leak.mean()}
    shares = model.diagnostics().modality_shares["X_spatial"]
    return found | {"type_knn": types["knn"], "type_ari": types["ari"], "rna_share_of_spatial": shares.get("rna", 1)}


def joint(seeds):
    """The last cause is seen only in chromatin."""
    runs = {}
    for seed in seeds:
        whole = tissue(peaks=5000, proteins=30, seed=seed)
        rna, atac, causes, rng = whole["rna"], whole["atac"], all_causes(whole), np.random.default_rng(seed)
        in_region = (rna.obs["region"] == "0").to_numpy()
        noise = ad.AnnData(sparse.csr_matrix(rng.poisson(0.06, atac.shape).astype("f")), atac.obs[[]], atac.var[[]])
        cases = {
            "RNA": {"rna": rna},
            "RNA, noise": {"rna": rna, "atac": noise},
            "RNA, ATAC": {"rna": rna, "atac": atac},
            "RNA, ATAC, protein": dict(whole.mod),
            "30% lack ATAC": {"rna": rna, "atac": atac[rng.random(atac.n_obs) > 0.3]},
            "a region lacks ATAC": {"rna": rna, "atac": atac[~in_region]},
            "a region lacks RNA": {"rna": rna[~in_region], "atac": atac},
            "half lacks RNA": {"rna": rna[rna.obsm["spatial"][:, 0] > 39], "atac": atac},
        }
        for name, parts in cases.items():
            mdata = join({key: part.copy() for key, part in parts.items()}, rna)
            runs.setdefault(name, []).append(recovery(mdata, causes, seed))
    for name, each in runs.items():
        show_means(each, study="joint", data=name)


def mapping(seeds):
    """Train on two sections, then map the third without a twentieth of its genes."""
    whole, runs = real("starmap_mpfc"), []
    for seed in seeds:
        new = whole.obs["section"] == whole.obs["section"].unique()[seed % 3]
        known, mapped = whole[~new].copy(), whole[new, np.arange(whole.n_vars) % 20 != seed].copy()
        smo.fit(known, library_key="section", config=QUIET, seed=seed).transform(mapped)
        runs.append({})
        for slot, label in {"X_intrinsic": "cell_type", "X_niche": "region"}.items():
            classifier = KNeighborsClassifier(15).fit(known.obsm[slot], known.obs[label])
            runs[-1][label] = classifier.score(mapped.obsm[slot], mapped.obs[label])
    show_means(runs, study="labels transferred")


def lsi(seeds):
    import muon

    adata = real("scatac_bonemarrow")
    adata.X = adata.X.astype(np.float32)
    plugin = smo.modality("atac")
    plugin.fit(adata, seeds[0])
    ours = plugin.representations(adata)["X_lsi"]
    muon.atac.pp.tfidf(adata)
    muon.atac.tl.lsi(adata, n_comps=50)
    for name, values in {
        "simvi_mo": ours,
        "muon": adata.obsm["X_lsi"],
        "muon, 2:50": adata.obsm["X_lsi"][:, 1:],
    }.items():
        show(study="LSI", method=name, type_knn=scores.label_scores(values, adata.obs["cell_type"])["knn"])


if __name__ == "__main__":
    run_studies([joint, mapping, lsi], 3)
