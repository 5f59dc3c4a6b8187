"""Score embeddings beside their baselines: python benchmarks/embeddings.py [METHOD ...] [--seeds 3].

Baselines need `pip install scvi-tools cellcharter scib-metrics` and `pip install --no-deps pybanksy`.
"""

import contextlib
import importlib.util
import io
import time

import numpy as np
import pandas as pd
from common import QUIET, library_key, real, run_peer, run_studies, show, show_means, tissue, yardstick
from scipy.spatial import KDTree

import simvi_mo as smo

DATASETS = ["starmap_mpfc", "osmfish_cortex", "cosmx_lung", "xenium_breast", "yardstick"]
scores = yardstick("scores")


def score(adata, intrinsic, niche, spatial=None):
    found = {"type_knn": scores.label_scores(intrinsic, adata.obs["cell_type"])["knn"]}
    if "region" in adata.obs:
        found["region_ari"] = scores.label_scores(niche, adata.obs["region"])["ari"]
    if "true_causes" in adata.obsm:
        found["leak"] = scores.cause_r2(intrinsic, adata.obsm["true_causes"]).mean()
        found["cause_r2"] = scores.cause_r2(niche if spatial is None else spatial, adata.obsm["true_causes"]).mean()
    if library_key(adata) and importlib.util.find_spec("scib_metrics"):
        found |= scib_scores(np.asarray(intrinsic, np.float32), adata.obs["cell_type"], adata.obs["section"])
    return found


def scib_scores(embedding, labels, batches):
    import scib_metrics as scib

    labels, batches = pd.factorize(labels)[0], pd.factorize(batches)[0]
    graph = scib.nearest_neighbors.jax_approx_min_k(embedding, 90)
    clustered = scib.nmi_ari_cluster_labels_kmeans(embedding, labels)
    conservation = [*clustered.values(), scib.silhouette_label(embedding, labels), scib.clisi_knn(graph, labels)]
    mixing = [scib.silhouette_batch(embedding, labels, batches), scib.ilisi_knn(graph, batches)]
    mixing.append(scib.graph_connectivity(graph.subset_neighbors(15), labels))
    return {"scib_biology": np.mean(conservation), "scib_batch": np.mean(mixing)}


def study(embed, datasets=DATASETS):
    def run(seeds):
        for name in datasets:
            runs = []
            for seed in seeds:
                adata = tissue(seed=seed) if name == "yardstick" else real(name)
                adata.X = adata.X.astype(np.float32)
                start = time.perf_counter()
                with contextlib.redirect_stdout(io.StringIO()):
                    embeddings = embed(adata, seed)
                runs.append({"seconds": time.perf_counter() - start} | score(adata, *embeddings))
                show(method=embed.__name__, data=name, seed=seed, **runs[-1])
            show_means(runs, method=embed.__name__, data=name)

    run.__name__ = embed.__name__
    return run


def apart(adata):
    """Give coordinates in which sections do not overlap."""
    xy = np.array(adata.obsm["spatial"], float)
    if library_key(adata):
        xy[:, 0] += 3 * np.ptp(xy) * pd.factorize(adata.obs["section"])[0]
    return xy


def scaled(adata):
    import scanpy as sc

    adata = adata.copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    adata.X = adata.to_df().to_numpy()
    sc.pp.scale(adata, max_value=10)
    return adata


def components(values, seed):
    from sklearn.decomposition import PCA

    return PCA(20, random_state=seed).fit_transform(values)


def default(adata, seed):
    smo.fit(adata, library_key=library_key(adata), config=QUIET, seed=seed)
    return adata.obsm["X_intrinsic"], adata.obsm["X_niche"], adata.obsm["X_spatial"]


def paper(adata, seed):
    """Regions are scored on the spatial embedding, as simvi's are."""
    smo.fit(adata, library_key=library_key(adata), preset="paper", config=QUIET, seed=seed)
    return adata.obsm["X_intrinsic"], adata.obsm["X_spatial"]


def simvi(adata, seed):
    arrays = run_peer(adata, "--seed", seed)[1]
    return arrays["z"], arrays["s"]


def pca(adata, seed):
    """With the mean of 30 neighbours for regions."""
    own, xy = components(scaled(adata).X, seed), apart(adata)
    return own, own[KDTree(xy).query(xy, 30)[1]].mean(1)


def cellcharter(adata, seed):
    """scVI, for about 2,500 steps, then CellCharter's means over three hops."""
    import cellcharter as cc
    import scvi
    import squidpy as sq

    scvi.settings.seed = seed
    scvi.model.SCVI.setup_anndata(adata, batch_key=library_key(adata))
    model = scvi.model.SCVI(adata)
    epochs = round(2500 * 128 / (0.9 * adata.n_obs))
    model.train(epochs, plan_kwargs={"n_epochs_kl_warmup": epochs}, enable_progress_bar=False)
    adata.obsm["X_scVI"], adata.obsm["spatial"] = model.get_latent_representation(), apart(adata)
    sq.gr.spatial_neighbors(adata, coord_type="generic", delaunay=True)
    cc.gr.remove_long_links(adata)
    cc.gr.aggregate_neighbors(adata, n_layers=3, use_rep="X_scVI")
    return adata.obsm["X_scVI"], adata.obsm["X_cellcharter"]


def banksy(adata, seed):
    """With its authors' weights: 0.2 for cell types and 0.8 for regions."""
    from banksy.embed_banksy import generate_banksy_matrix
    from banksy.initialize_banksy import initialize_banksy

    adata = scaled(adata)
    adata.obsm["xy"] = xy = apart(adata)
    adata.obs["x"], adata.obs["y"] = xy.T
    plots = dict.fromkeys(["plt_edge_hist", "plt_nbr_weights", "plt_agf_angles", "plt_theta"], False)
    weights = initialize_banksy(adata, ("x", "y", "xy"), 15, "scaled_gaussian", max_m=1, **plots)
    found = generate_banksy_matrix(adata, weights, [0.2, 0.8], 1)[0]["scaled_gaussian"]
    return [components(np.nan_to_num(found[weight]["adata"].X), seed) for weight in (0.2, 0.8)]


if __name__ == "__main__":
    slow = ["starmap_mpfc", "yardstick"]
    run_studies([*map(study, [default, pca, banksy, cellcharter]), study(paper, slow), study(simvi, slow)], 3)
