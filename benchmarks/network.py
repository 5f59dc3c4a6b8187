"""What training adds to the closed-form stage: python benchmarks/network.py [STUDY ...] [--seeds 3]."""

import numpy as np
from common import QUIET, join, library_key, p22, real, run_studies, show_means, tissue, yardstick
from scipy.spatial import KDTree
from sklearn.metrics import adjusted_rand_score

import simvi_mo as smo
from simvi_mo._utils.arrays import demean, level_means

scores = yardstick("scores")
KINDS = ["contact", "wider", "fields"]
ABLATIONS = {
    "none": {},
    "no training": {"learning_rate": 0},
    "no ring layer": {"response_weight": 0},
    "no anchor": {"anchor_weight": 0},
    "no penalty": {"penalty_weight": 0},
    "no linear path from the treatment": {"wide_context": False},
    "no gradient clipping": {"max_gradient_norm": None},
    "attention": {"attention": True},
    "group prior": {"group_prior": True},
}


def nonlinear_causes(cells, kind):
    """Give three causes, which follow the neighbours' types or, for "fields", smooth fields and cell states."""
    nearest = KDTree(cells.xy).query(cells.xy, 21)[1][:, 1:]

    def count(cell_type, size):
        return (cells.cell_type[nearest[:, :size]] == cell_type).sum(1)

    if kind == "contact":
        return [count(7, 6) >= 2, (count(5, 6) > 0) & (count(6, 6) > 0), count(6, 6) == 0]
    if kind == "wider":
        return [count(7, 12) >= 2, (count(5, 15) - 1.1) * (count(6, 15) - 1.1), (count(5, 8) > 0) ^ (count(7, 8) > 0)]
    state = cells.programs[nearest[:, :10], 0].mean(1)
    return [cells.causes[:, 1] > 0.5, cells.causes[:, 0] * count(7, 10), state > 0.2]


def nonlinear_tissue(kind, seed, n_cells=6000):
    module, rng = yardstick("tissue"), np.random.default_rng(seed)
    cells = module.place_cells(rng, n_cells)
    causes = np.column_stack(nonlinear_causes(cells, kind)).astype(float)
    cells.causes = ((causes - causes.mean(0)) / causes.std(0)).clip(-3, 3)
    return module.assay(rng, cells, [f"gene{i}" for i in range(500)], [0, 1, 2], 400, 0.4)


def recovery(adata, config, seed):
    """Give the mean R² of the causes from the spatial embedding, and from the intrinsic one."""
    smo.fit(adata, config=QUIET | config, seed=seed)
    return [
        scores.cause_r2(adata.obsm[slot], adata.obsm["true_causes"]).mean() for slot in ("X_spatial", "X_intrinsic")
    ]


def ablation(seeds):
    for name, config in ABLATIONS.items():
        runs = []
        for seed in seeds:
            adata, run = tissue(seed=seed, strength=0.3), {}
            run["linear"], run["leak"] = recovery(adata, config, seed)
            responsive = adata.var_names[adata.var["is_spatial"]]
            effects = smo.spatial_effects(adata, features=responsive).values().to_numpy()
            run["effect_r"] = scores.effect_scores(effects, adata.obsm["true_effect"])["effect_r"]
            for kind in KINDS:
                run[kind], run[f"{kind} leak"] = recovery(nonlinear_tissue(kind, seed), config, seed)
            for data in ("starmap_mpfc", "osmfish_cortex"):
                adata = real(data)
                smo.fit(adata, library_key=library_key(adata), config=QUIET | config, seed=seed)
                run[f"{data} types"] = scores.label_scores(adata.obsm["X_intrinsic"], adata.obs["cell_type"])["knn"]
                found = smo.tl.niches(adata, adata.obs["region"].nunique())
                run[f"{data} regions"] = adjusted_rand_score(adata.obs["region"], found.cat.codes)
            runs.append(run)
        show_means(runs, study="ablation", change=name)


def error_shares(truth, predicted, labels, hidden):
    """Give squared errors on the hidden cells, over that of the other cells' mean."""
    by_label = level_means(truth[~hidden], labels[~hidden], labels.max() + 1)[labels]
    whole = np.square(truth - truth[~hidden].mean(0))[hidden].sum()
    guesses = {"predict": predicted, "mean of the type": by_label}
    return {name: np.square(truth - guess)[hidden].sum() / whole for name, guess in guesses.items()}


def multiomes(seed):
    """Yield each one's name, data, plugins, column of types and chromatin as `predict` gives it."""
    simulated = {"yardstick": tissue(peaks=5000, seed=seed), "simulate": smo.datasets.simulate(n_proteins=0, seed=seed)}
    for name, mdata in simulated.items():
        counts = mdata["atac"].X.toarray()
        yield name, mdata, None, "cell_type", counts / counts.sum(1, keepdims=True) * np.median(counts.sum(1))
    mdata, plugins = p22()
    yield "P22", mdata, plugins, "rna_cluster", mdata["atac"].X


def hidden_atac(seeds):
    """30% of the cells lose their chromatin before the fit."""
    runs = {}
    for seed in seeds:
        for name, whole, plugins, label, truth in multiomes(seed):
            hidden = np.random.default_rng(seed).random(whole.n_obs) < 0.3
            labels = whole["rna"].obs[label].astype("category").cat.codes.to_numpy()
            for change, config in {"none": {}, "no modality dropout": {"modality_dropout": 0}}.items():
                mdata = join({"rna": whole["rna"].copy(), "atac": whole["atac"][~hidden].copy()}, whole["rna"])
                predicted = smo.fit(mdata, plugins, config=QUIET | config, seed=seed).predict(mdata, "atac").to_numpy()
                runs.setdefault((name, change), []).append(error_shares(truth, predicted, labels, hidden))
    for (name, change), each in runs.items():
        show_means(each, study="hidden ATAC", data=name, change=change)


def denoising(seeds):
    """Fit half of each count. Score the other half, and the change from average surroundings as an effect."""
    for name in ("yardstick", "xenium_breast", "starmap_mpfc"):
        runs = []
        for seed in seeds:
            adata = tissue(seed=seed) if name == "yardstick" else real(name)
            counts = adata.to_df().to_numpy(int)
            adata.X = half = np.random.default_rng(seed).binomial(counts, 0.5).astype(np.float32)
            model = smo.fit(adata, library_key=library_key(adata), config=QUIET, seed=seed)
            observed, labels = model.predict(adata), adata.obs["cell_type"].cat.codes.to_numpy() + 1
            guesses = {
                "predict": observed.reindex(columns=adata.var_names, fill_value=0).to_numpy(),
                "own counts": half,
            }
            guesses["mean of the type"] = level_means(half, labels)[labels]
            other, run = (counts - half)[half.any(1)], {}
            for guess, values in guesses.items():
                shares = values[half.any(1)] / values[half.any(1)].sum(1, keepdims=True)
                run[guess] = np.square(other - shares * other.sum(1, keepdims=True)).mean()
            if name == "yardstick":
                change = np.log1p(2 * observed) - np.log1p(2 * model.predict(adata, surroundings="average"))
                change = demean(change.loc[:, adata.var["is_spatial"]].to_numpy(), labels)
                run |= scores.effect_scores(change, adata.obsm["true_effect"])
            runs.append(run)
        show_means(runs, study="denoising", data=name)


if __name__ == "__main__":
    run_studies([ablation, hidden_atac, denoising], 3)
