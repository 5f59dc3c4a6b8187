"""Accuracy and calibration of spatial effects: python benchmarks/calibration.py [STUDY ...] [--seeds 5]."""

import numpy as np
import pandas as pd
from common import QUIET, join, library_key, real, run_studies, show_means, tissue, yardstick

import simvi_mo as smo

scores = yardstick("scores")


def fitted(data, seed, config=QUIET, **options):
    smo.fit(data, library_key=library_key(data), config=config, seed=seed, **options)
    return data


def simulated(seed, n_cells=6000, **options):
    return smo.datasets.simulate(n_cells, 300, 0, n_proteins=0, seed=seed, **options)["rna"].copy()


def null_scores(table):
    return {"p_below_0.05": (table["pval"].dropna() < 0.05).mean(), "any_call": (table["qval"] < 0.05).any()}


def accuracy(seeds):
    makers = {
        "yardstick": lambda seed: tissue(seed=seed),
        "yardstick, strength 0.25": lambda seed: tissue(seed=seed, strength=0.25),
        "simulate": simulated,
        "simulate, 50,000 cells": lambda seed: simulated(seed, 50_000),
    }
    for name, make in makers.items():
        runs = []
        for seed in seeds:
            adata = fitted(make(seed), seed)
            effects, truth = smo.spatial_effects(adata), adata.var["is_spatial"].to_numpy()
            calls = scores.calling_scores(effects.table["r2_spatial"], effects.table["qval"], truth)
            runs.append(scores.effect_scores(effects.values(truth).to_numpy(), adata.obsm["true_effect"]) | calls)
            runs[-1]["taken_for_spill_over"] = effects.table["spill_over"][truth].mean()
        show_means(runs, study="accuracy", data=name)


def _every_outcome(name, seeds, n_cells=6000, missing=0.0, **options):
    runs = {}
    for seed in seeds:
        mdata = tissue(cells=n_cells, peaks=2000, proteins=30, strength=0, seed=seed)
        rng, rna = np.random.default_rng(seed), mdata["rna"]
        if missing:
            parts = {key: mdata[key][rng.random(n_cells) > missing].copy() for key in ["atac", "prot"]}
            mdata = join({"rna": rna} | parts, rna)
        fitted(mdata, seed, **options)
        by_type = rng.normal(size=(8, 200))[rna.obs["cell_type"].cat.codes]
        outcomes = {key: key for key in ["rna", "atac", "atac:X_lsi", "prot"]}
        for key, outcome in (outcomes | {"array": by_type + rng.standard_t(4, by_type.shape)}).items():
            runs.setdefault(key, []).append(null_scores(smo.spatial_effects(mdata, outcome).table))
    for key, each in runs.items():
        show_means(each, study="null", data=name, outcome=key)


def null(seeds):
    _every_outcome("6,000 cells", seeds)
    _every_outcome("with labels", seeds, labels_key="cell_type")
    _every_outcome("30% missing", seeds, missing=0.3)
    _every_outcome("1,000 cells", seeds, 1000)


def null_large(seeds):
    _every_outcome("50,000 cells", seeds, 50_000)


def shuffled(seeds):
    for name in ["cosmx_lung", "xenium_breast"]:
        runs = {None: [], "cell_type": []}
        for seed in seeds:
            adata = real(name)
            kinds = pd.factorize(adata.obs["cell_type"])[0]
            order = np.lexsort((np.random.default_rng(seed).random(adata.n_obs), kinds))
            adata.obsm["spatial"][np.argsort(kinds, kind="stable")] = adata.obsm["spatial"][order]
            fitted(adata, seed, QUIET | {"one_tissue": True})  # the shuffle mixes the fields of view
            for by, each in runs.items():
                each.append(null_scores(smo.spatial_effects(adata, by=by).table))
        for by, each in runs.items():
            show_means(each, study="shuffled within type", data=name, by=by)


def confounders(seeds):
    cases = {
        "depth drift": {"depth_drift": 0.5},
        "types in patches": {"patchy": True},
        "batch effects": {"n_sections": 3, "batch_effect": 0.4},
        "clone": {"clone": True},
    }
    for name, options in cases.items():
        runs = []
        for seed in seeds:
            adata = fitted(simulated(seed, strength=0, **options), seed)
            effects = smo.spatial_effects(adata)
            runs.append(null_scores(effects.table))
            if "is_clone" in adata.obs:
                flagged = effects.flagged.groupby(adata.obs["is_clone"]).mean()
                runs[-1] |= {"clone_flagged": flagged[True], "others_flagged": flagged[False]}
        show_means(runs, study="confounder", data=name)


def spill_over(seeds):
    for strength in (0, 0.5):
        runs = []
        for seed in seeds:
            adata = fitted(simulated(seed, strength=strength, spill_over=0.1), seed)
            table, truth = smo.spatial_effects(adata).table, adata.var["is_spatial"]
            runs.append({"false_responses": (table["call"] == "response")[~truth].sum()})
            runs[-1]["called_spill_over"] = table["spill_over"][~truth].sum()
            runs[-1]["true_responses_kept"] = (table["call"] == "response")[truth].mean()
        show_means(runs, study="spill-over", strength=strength)


def patients(seeds):
    for change in (0, 1):
        runs = []
        for seed in seeds:
            adata = fitted(simulated(seed, 12_000, n_patients=8, condition_effect=change), seed)
            table = smo.tl.compare(adata, smo.spatial_effects(adata), sample_key="patient", condition_key="condition")
            differs = adata.var["differs_by_condition"]
            runs.append(null_scores(table[~differs]) | {"power_at_p_0.05": (table["pval"][differs] < 0.05).mean()})
        show_means(runs, study="compare, 4 + 4 patients", condition_effect=change)


def intervals(seeds):
    """Given the true latents, cover the slopes of a noise-free copy of each gene."""
    runs = []
    for seed in seeds:
        adata = tissue(seed=seed)
        truth, kinds = adata.var["is_spatial"].to_numpy(), adata.obs["cell_type"]
        counts = adata.X.toarray()
        depth = counts.sum(1, keepdims=True)
        exact = np.zeros(counts.shape)
        exact[:, truth] = adata.obsm["true_effect"]
        # Real count noise, from genes that do not respond, on top of the true effects.
        noise = np.log1p(counts / depth * np.median(depth))[:, np.resize(np.flatnonzero(~truth), len(truth))]
        latents = pd.get_dummies(kinds).to_numpy(float), adata.obsm["true_causes"]
        options = {"coordinates": adata.obsm["spatial"], "groups": kinds, "depth": np.log(depth)}
        found, true = (
            smo.effects.estimate(y, *latents, **options).by_group(kinds.array) for y in (exact + noise, exact)
        )
        found = found.dropna(subset="effect")
        covered = true["effect"][found.index].fillna(0).between(found["lower"], found["upper"])
        runs.append({"coverage": covered.mean(), "of_responsive": covered[truth[found["feature"]]].mean()})
    show_means(runs, study="intervals")


if __name__ == "__main__":
    run_studies([accuracy, null, null_large, shuffled, confounders, spill_over, patients, intervals], 5)
