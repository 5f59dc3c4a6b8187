"""States, profiles and the whole workflow, on fitted tissues."""

import numpy as np
import pandas as pd
import pytest
from sklearn.cluster import KMeans

import simvi_mo as smo
from simvi_mo import InputError

CTCF = "MA0139.1"


def fitted_tissue(strength, key=None):
    mdata = smo.datasets.simulate(1200, 60, 1000, n_proteins=0, strength=strength)
    smo.fit(mdata, config=smo.Config(epochs=3, progress=False), key_added=key)
    return mdata, smo.spatial_effects(mdata, f"atac:X_lsi_{key}" if key else "atac:X_lsi", fit_key=key)


@pytest.fixture(scope="module")
def responsive():
    return fitted_tissue(0.8)


@pytest.fixture(scope="module")
def inert():
    """Nothing responds to space. The fit is under a key of its own, which `differential` must find."""
    return fitted_tissue(0, "b")


@pytest.fixture
def mdata(responsive):
    return responsive[0].copy()


@pytest.fixture
def effects(responsive):
    return responsive[1]


@pytest.fixture(scope="module")
def sources(responsive, tmp_path_factory):
    genome = smo.datasets.simulate_genome(responsive[0], tmp_path_factory.mktemp("genome") / "g.fa", CTCF)
    jaspar = smo.tl.load_motifs(release="JASPAR2020")
    return {"genome": genome, "motifs": [*jaspar[::10], CTCF], "release": "JASPAR2020"}


def most_called(mdata, key, **options):
    tables = (smo.tl.differential(mdata, "atac", groupby=key, group=g, **options) for g in mdata.obs[key].unique())
    return max((table["qval"] < 0.05).mean() for table in tables)


def test_states_follow_the_causes_and_are_numbered_by_size(mdata, effects):
    labels = smo.tl.states(mdata, effects, n_states=4)
    assert labels.value_counts(sort=False).is_monotonic_decreasing
    assert list(labels.cat.categories) == list("0123")
    causes = pd.DataFrame(np.asarray(mdata["atac"].obsm["true_causes"]), labels.index)
    assert (causes.groupby(labels, observed=True).transform("mean").var() / causes.var()).max() > 0.4
    pd.testing.assert_series_equal(smo.tl.states(mdata, effects, n_states=4), labels)


@pytest.mark.parametrize("options", [{}, {"resolution": 0.5}])
def test_states_within_a_cell_type_of_reordered_data(mdata, effects, options):
    mdata, kind = mdata[::-1].copy(), mdata.obs["cell_type"].mode()[0]
    labels = smo.tl.states(mdata, effects, cells={"cell_type": kind}, key_added="inner", **options)
    assert (labels.notna() == (mdata.obs["cell_type"] == kind)).all()
    first_axis = effects.embedding()["PC0"].loc[labels.dropna().index]
    assert first_axis.groupby(labels, observed=True).transform("mean").var() > 0.3 * first_axis.var()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_states": 2, "resolution": 1}, "not both"),
        ({"n_states": 0}, "Cannot make 0"),
        ({"resolution": 0}, "positive"),
        ({"cells": np.arange(1200) < 5}, "Only 5"),
    ],
)
def test_bad_options_write_nothing(mdata, effects, options, message):
    with pytest.raises(InputError, match=message):
        smo.tl.states(mdata, effects, **options)
    assert "state" not in mdata.obs


def test_states_without_a_spatial_effect_have_no_peaks(inert):
    mdata, effects = inert[0].copy(), inert[1]
    smo.tl.states(mdata, effects, n_states=6)
    mdata.obs["own"] = KMeans(6, n_init=1, random_state=0).fit_predict(effects.values())
    assert most_called(mdata, "own", adjust_identity=False) > 0.03
    assert most_called(mdata, "own") <= 0.01
    assert most_called(mdata, "state") <= 0.01


def test_cell_types_keep_their_markers_even_under_the_name_of_old_states(mdata, effects):
    smo.tl.states(mdata, effects)
    mdata.obs["state"] = mdata.obs["cell_type"]
    unguarded = most_called(mdata, "cell_type", adjust_identity=False, check_noise=False)
    assert most_called(mdata, "cell_type") == most_called(mdata, "state") == unguarded > 0.2


def test_a_label_of_whole_samples_is_not_taken_for_a_niche(mdata):
    x = mdata.obsm["spatial"][:, 0]
    mdata.obs["sample"] = pd.qcut(x, 4, labels=False)
    mdata.obs["condition"] = mdata.obs["sample"] // 2
    table = smo.tl.differential(mdata, "atac", groupby="condition", group=1, sample_key="sample")
    assert table.attrs["adjusted_for"] == ["depth"]


def test_the_workflow_links_the_planted_motif_to_genes(mdata, effects, sources, tmp_path):
    mdata["rna"].var_names = ["Ctcf", *mdata["rna"].var_names[1:]]
    genes, peaks = mdata["rna"].var_names, mdata["atac"].var_names.str.extract(r"(.+):(\d+)-")
    starts = zip(genes, peaks.to_numpy()[::16], strict=False)
    rows = (f'{contig}\tx\tgene\t{at}\t{at}\t.\t+\t.\tgene_id "{gene}";\n' for gene, (contig, at) in starts)
    (tmp_path / "genes.gtf").write_text("".join(rows))
    found = smo.tl.regulatory_workflow(mdata, effects, gtf=tmp_path / "genes.gtf", n_states=4, **sources)

    best = found.motifs.sort_values("pval").iloc[0]
    assert (best["motif"], best["qval"] < 1e-3) == (CTCF, True)
    assert found.states.equals(mdata.obs["state"])
    called = found.peaks.query("qval < 0.05")
    assert mdata["atac"].var["is_spatial"][called["peak"]].mean() > 0.85

    links = found.links.query("motif == @CTCF and group == @best.group").set_index("peak")
    assert len(links) == best["n_peaks"]
    assert (links["peak_log2fc"] > 0).all()
    expression = smo.tl.differential(mdata, "rna", groupby="state", group=best["group"])
    np.testing.assert_allclose(links["factor_log2fc"], expression.loc["Ctcf", "log2fc"])
    targets = smo.tl.peak_genes(mdata, tmp_path / "genes.gtf")["gene"][links.index]
    assert links["target"].dropna().to_dict() == targets.dropna().to_dict() != {}
    np.testing.assert_allclose(links["target_qval"], expression["qval"].reindex(targets))


def test_the_workflow_starts_from_one_types_response_to_an_exposure(mdata, sources, tmp_path):
    causes = pd.DataFrame(np.asarray(mdata["atac"].obsm["true_causes"]), mdata.obs_names, ["field", "chromatin"])
    mdata["rna"].var_names = ["Ctcf", *mdata["rna"].var_names[1:]]
    mdata.obs["lineage"] = np.where(mdata.obs["cell_type"] == "macrophage", "myeloid", "other")
    options = {"by": "lineage", "covariates": "cell_type", "exposure": causes}
    effects = smo.spatial_effects(mdata, "atac:X_lsi", **options)
    found = smo.tl.regulatory_workflow(mdata, effects, cell_type="other", driver="chromatin", **sources)

    expected = smo.spatial_effects(mdata, "atac", **options).drivers()
    expected = expected.query("cell_type == 'other' and driver == 'chromatin'").set_index("feature")
    high = found.peaks.query("group == 'high'").set_index("peak").loc[expected.index]
    np.testing.assert_allclose(high[["effect", "pval"]], expected[["effect", "pval"]], rtol=1e-3)
    assert (mdata["atac"].var["true_cause"][high.index[high["qval"] < 0.05]] == "chromatin").mean() > 0.8
    assert found.motifs.sort_values("pval")["motif"].iloc[0] == CTCF
    assert (found.links["peak_effect"] > 0).all()
    assert found.links["factor_effect"].notna().any()
    assert found.states.notna().equals(mdata.obs["lineage"] == "other")
    assert "state" not in mdata.obs
    smo.report.write(mdata, effects, tmp_path / "report.html", regulation=found)
    assert "a response to chromatin around other" in (tmp_path / "report.html").read_text("utf-8")
    with pytest.raises(InputError, match="the drivers that 'other' meets"):
        smo.tl.regulatory_workflow(mdata, effects, cell_type="other", driver="myeloid", **sources)


def test_the_workflow_says_why_it_found_nothing(inert, sources):
    found = smo.tl.regulatory_workflow(inert[0].copy(), inert[1], n_states=2, **sources)
    assert found.motifs.empty
    assert found.links.empty
    assert {"motif", "score", "share", "n_peaks"} <= set(found.motifs)
    assert ["too few for motifs" in note for note in found.notes] == [True, True]


def test_a_wrong_genome_leaves_the_data_alone(mdata, effects, tmp_path):
    (tmp_path / "other.fa").write_text(">2L\nACGT\n")
    with pytest.raises(InputError, match="genome build"):
        smo.tl.regulatory_workflow(mdata, effects, genome=tmp_path / "other.fa")
    assert "state" not in mdata.obs


def test_deviations_are_an_outcome_in_which_the_planted_motif_responds_most(mdata, sources):
    table = smo.spatial_effects(mdata, smo.tl.motif_deviations(mdata, **sources)).table
    assert table["r2_spatial"].idxmax() == CTCF
    assert table.loc[CTCF, "qval"] < 0.01


def test_profiles_are_bin_means_clustered_by_shape(mdata):
    effects = smo.spatial_effects(mdata, "rna")
    mdata.obs["depth"] = y = mdata.obsm["spatial"][:, 1]
    found = smo.tl.effect_profiles(mdata, effects, n_bins=6, n_clusters=3)
    assert found.values.index.equals(effects.table.query("qval < 0.05").index)
    expected = effects.values(found.values.index).groupby(pd.cut(y, 6, labels=False)).mean().T
    np.testing.assert_allclose(found.values, expected, atol=1e-5)
    assert found.n_cells.sum() == mdata.n_obs
    alike, together = np.corrcoef(found.values), np.equal.outer(*[found.clusters.cat.codes.to_numpy()] * 2)
    assert alike[together].mean() > alike[~together].mean() + 0.5
    np.testing.assert_array_equal(smo.tl.effect_profiles(mdata, effects, axis="depth", n_bins=6).values, found.values)
    for axis, message in (("z", "no z"), ("cell_type", "not numeric")):
        with pytest.raises(InputError, match=message):
            smo.tl.effect_profiles(mdata, effects, axis=axis)
