import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.spatial import KDTree

import simvi_mo as smo
from simvi_mo import InputError


@pytest.fixture(scope="module")
def pairs(small_fitted):
    genes = small_fitted["rna"].var_names
    return pd.DataFrame({"ligand": [genes[0], genes[2], "Unmeasured"], "receptor": [genes[1], genes[1], genes[3]]})


@pytest.fixture(scope="module")
def strength(small_fitted, pairs):
    return smo.tl.ligand_receptor_strength(small_fitted, pairs)


def test_strength_is_the_neighbours_ligand_plus_the_cells_receptor(small_fitted, pairs, strength):
    counts, xy = small_fitted["rna"].X.toarray(), small_fitted.obsm["spatial"]
    totals = counts.sum(1, keepdims=True)
    normalised, nearest = np.log1p(counts / totals * np.median(totals)), KDTree(xy).query(xy, 11)[1][:, 1:]
    np.testing.assert_allclose(strength, normalised[nearest].mean(1)[:, [0, 2]] + normalised[:, [1]], atol=1e-4)
    assert list(strength) == (pairs["ligand"] + "->" + pairs["receptor"])[:2].tolist()
    assert strength.attrs["n_skipped"] == 1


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
