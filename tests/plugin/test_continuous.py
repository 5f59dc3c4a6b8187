"""Values that are already normalised or embedded."""

import numpy as np
import pytest
from anndata import AnnData
from sklearn.decomposition import PCA

import simvi_mo as smo
from simvi_mo._utils.matrices import dense


@pytest.fixture(scope="module")
def components(small_tissue):
    values = PCA(15, random_state=0).fit_transform(np.log1p(dense(small_tissue["rna"].X)))
    return AnnData(values, small_tissue.obs[["cell_type"]], obsm={"spatial": small_tissue.obsm["spatial"]})


@smo.testing.parametrize_checks
def test_contract(check, components):
    check("continuous", components)


@pytest.mark.parametrize(
    ("unit", "scaling", "shared"), [(1, "auto", True), (1e3, "auto", False), (1, "feature", False)]
)
def test_components_keep_their_order_and_unlike_units_are_evened_out(components, unit, scaling, shared):
    adata, plugin = components.copy(), smo.modality("continuous", scaling=scaling)
    adata.X[:, 5] *= unit
    plugin.fit(adata, 0)
    expected = adata.X.std(0) / np.median(adata.X.std(0)) if shared else 1
    np.testing.assert_allclose(plugin.encoder_input(adata).std(0), expected, rtol=1e-3)


def test_the_remedy_for_values_that_are_not_counts_works_in_any_unit(components):
    adata = components.copy()
    adata.X = 1000 * adata.X - 7
    with pytest.raises(smo.InputError, match="modalities='continuous'"):
        smo.fit(adata)
    model = smo.fit(adata, modalities="continuous", config={"epochs": 20})
    assert np.square(model.predict(adata) - adata.X).mean(axis=None) < 0.3 * adata.X.var(0).mean()
    assert smo.spatial_effects(adata, by="cell_type").table["qval"].min() < 0.01
