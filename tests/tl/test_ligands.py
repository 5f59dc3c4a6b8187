import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.spatial import KDTree

import simvi_mo as smo
from simvi_mo import InputError
from simvi_mo.tl.ligands import receptor_levels


@pytest.fixture(scope="module")
def pairs(small_fitted):
    genes = small_fitted["rna"].var_names
    return pd.DataFrame({"ligand": [genes[0], genes[2], "Unmeasured"], "receptor": [genes[1], genes[1], genes[3]]})


@pytest.fixture(scope="module")
def strength(small_fitted, pairs):
    return smo.tl.ligand_receptor_strength(small_fitted, pairs)


@pytest.fixture(scope="module")
def normalised(small_fitted):
    counts = small_fitted["rna"].X.toarray()
    totals = counts.sum(1, keepdims=True)
    return np.log1p(counts / totals * np.median(totals))


@pytest.fixture(scope="module")
def nearest(small_fitted):
    xy = small_fitted.obsm["spatial"]
    return KDTree(xy).query(xy, 11)[1][:, 1:]


def test_strength_is_the_geometric_mean_of_the_neighbours_ligand_and_own_receptor(pairs, strength, normalised, nearest):
    np.testing.assert_allclose(strength**2, normalised[nearest].mean(1)[:, [0, 2]] * normalised[:, [1]], atol=1e-4)
    assert set(strength[normalised[:, 1] == 0].to_numpy().ravel()) == {0}
    assert list(strength) == (pairs["ligand"] + "->" + pairs["receptor"])[:2].tolist()
    assert strength.attrs["n_skipped"] == 1


@pytest.mark.parametrize(
    ("columns", "prefix"),
    [
        (["ligand", "receptor"], ""),
        (["ligand_complex", "receptor_complex"], ""),
        (["ligand.complex", "receptor.complex"], ""),
        (["source_genesymbol", "target_genesymbol"], "COMPLEX:"),
    ],
)
def test_a_complex_is_its_least_subunit(small_fitted, normalised, nearest, columns, prefix):
    a, b, c, d = small_fitted["rna"].var_names[:4]
    table = pd.DataFrame([[f"{prefix}{a}_{b}", f"{prefix}{c}_{d}"], [a, f"{prefix}{c}_Unmeasured"]], columns=columns)
    if "complex" in columns[0]:
        table = table.assign(ligand=a, receptor=c)
    found = smo.tl.ligand_receptor_strength(small_fitted, table)
    expected = normalised[:, :2].min(1)[nearest].mean(1) * normalised[:, 2:4].min(1)
    assert expected.any()
    np.testing.assert_allclose(found[f"{a}_{b}->{c}_{d}"] ** 2, expected, atol=1e-4)
    assert (found.shape[1], found.attrs["n_skipped"]) == (1, 1)


def test_receptor_levels_keep_a_gene_with_an_underscore_whole(small_fitted, normalised):
    mdata = small_fitted.copy()
    mdata["rna"].var_names = ["A", "B", "A_B", "C_1", *mdata["rna"].var_names[4:]]
    found = receptor_levels(mdata, ["B->A_B", "a->b_a", "A->C_1_B", "A->C", "Absent->A", "distance", "A"], None)
    columns = {"B->A_B": [2], "a->b_a": [0, 1], "A->C_1_B": [1, 3]}
    assert list(found) == list(columns)
    for name, own in columns.items():
        np.testing.assert_allclose(found[name], normalised[:, own].min(1), atol=1e-4)


def test_negative_levels_count_as_absent(small_tissue, nearest):
    adata = small_tissue["protein"].copy()
    adata.obsm["spatial"] = small_tissue.obsm["spatial"]
    smo.fit(adata, modalities=smo.modality("protein", transform="clr"), config={"epochs": 1, "progress": False})
    logs = np.log1p(adata.to_df().to_numpy(float))
    centred = logs - logs.mean(1, keepdims=True)
    assert (centred[:, :2] < 0).any(0).all()
    found = smo.tl.ligand_receptor_strength(adata, pd.DataFrame([adata.var_names[:2]], columns=["ligand", "receptor"]))
    expected = centred[:, 0].clip(0)[nearest].mean(1) * centred[:, 1].clip(0)
    np.testing.assert_allclose(found.iloc[:, 0] ** 2, expected, atol=1e-4)


def test_a_file_in_celltalkdbs_layout_and_another_case(small_fitted, pairs, strength, tmp_path):
    table = pd.concat([pairs, pairs]).map(str.swapcase).add_suffix("_gene_symbol")
    table.assign(evidence=1).to_csv(tmp_path / "pairs.txt", sep="\t", index=False)
    pd.testing.assert_frame_equal(smo.tl.ligand_receptor_strength(small_fitted, tmp_path / "pairs.txt"), strength)


def test_unusable_pairs(small_fitted, pairs):
    with pytest.raises(InputError, match="columns 'ligand' and 'receptor'"):
        smo.tl.ligand_receptor_strength(small_fitted, pairs.set_axis(["a", "b"], axis=1))
    with pytest.raises(InputError, match="same kind of gene names"):
        smo.tl.ligand_receptor_strength(small_fitted, pairs + "_x")


def test_correlation_is_spearmans_within_the_chosen_cells(small_fitted, strength):
    effects, cells = smo.spatial_effects(small_fitted, "rna"), small_fitted.obs_names[::2]
    features = list(effects.table["pval"].nsmallest(3).index)
    found = smo.tl.ligand_receptor_correlation(small_fitted, effects, strength[::-1], cells=cells, features=features)
    expected = stats.spearmanr(strength.loc[cells], effects.values(features, cells)).statistic[:2, 2:]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert (list(found.index), list(found)) == (list(strength), features)
