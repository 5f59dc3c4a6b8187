import anndata as ad
import numpy as np
import pandas as pd
import pytest
from mudata import MuData
from scipy import sparse

import simvi_mo as smo
from simvi_mo.io.samples import read_sheet

BRIEF = {"epochs": 2, "progress": False}


def sample(genes, n_cells=30, seed=0):
    rng = np.random.default_rng(seed)
    counts = sparse.csr_matrix(rng.poisson(2, (n_cells, len(genes))).astype("f"))
    return ad.AnnData(counts, var=pd.DataFrame(index=list(genes)), obsm={"spatial": rng.random((n_cells, 2))})


def sheet_of(folder, samples, **columns):
    names = [f"{name}.{'h5mu' if isinstance(data, MuData) else 'h5ad'}" for name, data in samples.items()]
    for name, data in zip(names, samples.values(), strict=True):
        smo.io.write(data, folder / "data" / name)
    table = pd.DataFrame({"sample": list(samples), "path": [f"data/{name}" for name in names], **columns})
    table.to_csv(folder / "samples.csv", index=False)
    return folder / "samples.csv"


def test_panels_are_joined_by_name_and_what_one_lacks_is_nan(tmp_path):
    a, b = sample("ABCDEFGHIJKL"), sample("MKJIHGFEDCBA", seed=1)
    b.obs["batch"] = ["x", "y"] * 15
    data = smo.io.read_samples(sheet_of(tmp_path, {"a": a, "b": b}, batch=[1, 2], age=[61.5, 70]))
    expected = pd.concat([a.to_df().add_prefix("a_", axis=0), b.to_df().add_prefix("b_", axis=0)])
    pd.testing.assert_frame_equal(data.to_df(), expected, check_index_type=False, check_column_type=False)
    assert list(data.var_names[~data.var["measured_in_all"]]) == ["L", "M"]
    assert data.obs.groupby("sample", observed=True)[["batch", "age"]].first().values.tolist() == [[1, 61.5], [2, 70]]
    assert list(data.obs["batch_in_file"][30:]) == list(b.obs["batch"])
    np.testing.assert_array_equal(data.obsm["spatial"][30:], b.obsm["spatial"])


def test_samples_may_lack_a_modality_and_bring_their_own_tables(tmp_path):
    both = MuData({"rna": sample("ABCDEFGHIJ"), "protein": sample(["CD3", "CD8"])})
    both["protein"].obsm["spatial"], alone = both["rna"].obsm["spatial"], sample("ABCDEFGHIJ", seed=1)
    (tmp_path / "types.csv").write_text("barcode,cell_type\n" + "".join(f"{name},T\n" for name in alone.obs_names))
    data = smo.io.read_samples(sheet_of(tmp_path, {"alone": alone, "both": both}, labels_path=["types.csv", ""]))
    assert {key: adata.n_obs for key, adata in data.mod.items()} == {"rna": 60, "protein": 30}
    assert data["protein"].obs_names.str.startswith("both_").all()
    assert list(data.obs["cell_type"].isna()) == [False] * 30 + [True] * 30
    assert data.obsm["spatial"].shape == (60, 2)
    smo.io.write(data, tmp_path / "joined.h5mu")


@pytest.mark.parametrize(
    "text",
    [
        "sample,path\n007,data/a.h5ad\n8,data/b.h5ad\n",
        "\ufeffSample;Path\r\n007; data\\a.h5ad\r\n;\r\n8 ;data\\b.h5ad\r\n",
        "Study of 2026\n\npath\tsample\n./data/a.h5ad\t007\n{folder}/data/b.h5ad\t8\n",
    ],
)
def test_a_sheet_is_read_as_people_save_it(text, tmp_path):
    sheet = sheet_of(tmp_path, {"a": sample("AB"), "b": sample("AB")})
    sheet.write_text(text.format(folder=tmp_path), "utf-8", newline="")
    assert [(row.name, row.files["path"].name) for row in read_sheet(sheet)] == [("007", "a.h5ad"), ("8", "b.h5ad")]


def test_every_faulty_row_is_named_at_once(tmp_path):
    sheet = sheet_of(tmp_path, {"a": sample("AB")})
    sheet.write_text("sample,path\na,data/a.h5ad\na,data/none.h5ad\n,data/a.h5ad\nb,./data/a.h5ad\nc,\n")
    with pytest.raises(smo.InputError) as refusal:
        smo.io.read_samples(sheet)
    for fault in (
        "3, sample 'a': line 2 has the same name",
        "none.h5ad",
        "4 has no sample",
        "same path",
        "6 has no path",
    ):
        assert fault in str(refusal.value)
    sheet.write_text("sample,file\na,data/a.h5ad\n")
    with pytest.raises(smo.InputError, match="needs the columns sample and path"):
        smo.io.read_samples(sheet)


def test_a_sample_without_positions_is_named(tmp_path):
    with pytest.raises(smo.InputError, match=r"Line 3, sample 'b': No cell has a position"):
        smo.io.read_samples(sheet_of(tmp_path, {"a": sample("AB"), "b": ad.AnnData(sample("AB").to_df())}))


def test_panels_with_other_kinds_of_names_are_refused(tmp_path):
    with pytest.raises(smo.InputError, match=r"'b' shares 0 features.*one kind of names"):
        smo.io.read_samples(sheet_of(tmp_path, {"a": sample("ABC"), "b": sample("xyz")}))


@pytest.mark.parametrize("plugin", ["rna", "protein"])
def test_a_feature_is_tested_where_it_was_measured_and_changes_nothing_else(plugin, tmp_path):
    whole = smo.datasets.simulate(1000, 40, 0, n_proteins=0, n_sections=2, strength=1.5, store_effects=False)["rna"]
    lacking = whole.var_names[whole.var["is_spatial"]][0]
    first, second = (whole[whole.obs["section"] == name].copy() for name in whole.obs["section"].unique())
    samples = {"a": first, "b": second[:, second.var_names != lacking].copy()}
    data, by_hand = (
        smo.io.read_samples(sheet_of(tmp_path, samples)),
        ad.concat(samples, label="sample", index_unique="_"),
    )
    smo.fit(data, plugin, labels_key="cell_type", config=BRIEF)
    smo.fit(by_hand, plugin, library_key="sample", labels_key="cell_type", config=BRIEF)
    np.testing.assert_allclose(data.obsm["X_intrinsic"], by_hand.obsm["X_intrinsic"], atol=1e-4)

    effects, expected = smo.spatial_effects(data), smo.spatial_effects(by_hand).table
    np.testing.assert_allclose(np.log(effects.table["pval"].drop(lacking)), np.log(expected["pval"]), 0.1, 0.1)
    assert effects.table.loc[lacking, "call"] == "response"
    assert list(effects.values([lacking])[lacking].isna()) == list(data.obs["sample"] == "b")
    assert effects.by_type.query("feature == @lacking")["n_cells"].sum() == first.n_obs
