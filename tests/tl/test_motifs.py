import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import simvi_mo as smo
from simvi_mo import InputError
from simvi_mo.regulatory.deviations import background_bins

N_PEAKS, WIDTH = 2000, 300
CHOSEN = np.arange(N_PEAKS) % 8 == 0


@pytest.fixture(scope="module")
def motifs():
    jaspar = smo.tl.load_motifs(release="JASPAR2020")
    return [*jaspar[::6], *smo.tl.load_motifs(["CTCF", "SP1", "KLF15", "GATA2", "GATA4"], release="JASPAR2020")]


@pytest.fixture(scope="module")
def atac():
    """The first 50 cells have the chosen peaks more open."""
    rng = np.random.default_rng(0)
    rates = rng.lognormal(-1.5, 0.7, N_PEAKS) * np.where(np.outer(np.arange(200) < 50, CHOSEN), 2.5, 1)
    adata = ad.AnnData(sparse.csr_matrix(rng.poisson(rates)))
    adata.var_names = [f"1_{WIDTH * i}_{WIDTH * (i + 1)}" for i in range(N_PEAKS)]
    return adata


def write_genome(path, site=""):
    """The chosen peaks are richer in GC, and half of them hold `site`."""
    rng = np.random.default_rng(1)
    is_gc = rng.random((N_PEAKS, WIDTH)) < rng.normal(0.45 + 0.12 * CHOSEN, 0.07)[:, None]
    letters = np.array(list("ATGC"))[2 * is_gc + rng.integers(2, size=is_gc.shape)]
    letters[::16, 100 : 100 + len(site)] = list(site)
    path.write_text(">chr1\n" + "\n".join(map("".join, letters)))
    return path


@pytest.fixture(scope="module")
def genome(tmp_path_factory):
    return write_genome(tmp_path_factory.mktemp("genome") / "g.fa", "TGGCCACCAGGGGGCGCTA")


@pytest.fixture(scope="module")
def matches(atac, genome, motifs):
    return smo.tl.scan_motifs(atac, genome, motifs=motifs)


def test_the_planted_motif_comes_first(atac, genome):
    table = smo.tl.motif_enrichment(atac, atac.var_names[CHOSEN], genome=genome, release="JASPAR2020")
    assert len(table) == 746
    assert table["pval"].is_monotonic_increasing
    assert (table.index[0], table["name"].iloc[0]) == ("MA0139.1", "CTCF")
    assert table["share"].iloc[0] == pytest.approx(0.5, abs=0.1)
    assert table["log2_enrichment"].iloc[0] > 2
    family = table.set_index("name")["family"]
    assert family["FOS::JUN"] == family["FOSL2::JUNB"] != family["CTCF"]


def test_gc_alone_is_not_called(atac, motifs, tmp_path):
    matches = smo.tl.scan_motifs(atac, write_genome(tmp_path / "g.fa"), motifs=motifs)
    hits = matches.hits.toarray()
    assert (hits[CHOSEN].mean(0) > 2 * hits[~CHOSEN].mean(0)).sum() > 5
    assert (smo.tl.motif_enrichment(atac, CHOSEN, matches=matches)["qval"] < 0.05).sum() == 0


def test_copies_of_a_motif_do_not_make_it_more_significant(atac, genome):
    ctcf, other = smo.tl.load_motifs(["CTCF", "GATA2"], release="JASPAR2020")
    copies = [smo.tl.Motif(f"copy{i}", "copy", ctcf.counts) for i in range(9)]
    table = smo.tl.motif_enrichment(atac, CHOSEN, genome=genome, motifs=[*copies, other])
    np.testing.assert_allclose(table["qval"][:9], 10 * table["pval"][:9])


def test_two_sets_mirror_each_other(atac, matches):
    first, second = atac.var_names[CHOSEN], atac.var_names[1::8]
    forward = smo.tl.motif_enrichment(atac, first, versus=second, matches=matches)
    backward = smo.tl.motif_enrichment(atac, second, versus=first, matches=matches).loc[forward.index]
    assert forward.loc["MA0139.1", "qval"] < 1e-6
    np.testing.assert_allclose(forward["log2_enrichment"], -backward["log2_enrichment"], atol=1e-6)
    np.testing.assert_allclose(forward["pval"], backward["pval"], rtol=1e-6)


def test_a_background_may_include_the_peaks(atac, matches):
    tested = np.arange(N_PEAKS) % 2 == 0
    inclusive = smo.tl.motif_enrichment(atac, CHOSEN, background=tested, matches=matches)
    pd.testing.assert_frame_equal(
        inclusive, smo.tl.motif_enrichment(atac, CHOSEN, background=tested & ~CHOSEN, matches=matches)
    )
    assert inclusive.attrs == {"n_peaks": 250, "n_background": 750, "n_skipped": 0}


def test_peaks_on_absent_scaffolds_are_skipped_and_counted(atac, genome, caplog):
    atac = atac.copy()
    atac.var_names = ["GL000194.1_5_300", "GL000194.1_500_900", *atac.var_names[2:]]
    table = smo.tl.motif_enrichment(atac, CHOSEN, genome=genome, motifs=["CTCF"], release="JASPAR2020")
    assert table.attrs["n_skipped"] == 2
    assert "Skipped 2 of 2,000 peaks" in caplog.text


def test_bad_arguments(atac, matches, genome):
    for data, peaks, options, message in [
        (atac, [], {"matches": matches}, "empty"),
        (atac, ["1_0_301"], {"matches": matches}, "Did you mean '1_0_300'"),
        (atac, atac.var_names, {"matches": matches}, "0 other ones"),
        (atac, CHOSEN, {}, "genome="),
        (atac, CHOSEN, {"genome": genome.with_name("absent.fa"), "release": "JASPAR2020"}, "no FASTA file"),
        (atac, CHOSEN, {"matches": matches, "release": "JASPAR2018"}, "already fixes"),
        (atac[:, ::-1], CHOSEN, {"matches": matches}, "other peaks"),
    ]:
        with pytest.raises(InputError, match=message):
            smo.tl.motif_enrichment(data, peaks, **options)
    with pytest.raises(InputError, match="raw or binary counts"):
        smo.tl.motif_deviations(ad.AnnData(atac.X.log1p(), var=atac.var), matches=matches)


def sampled_deviations(counts, hits, draw_background):
    """chromVAR as published: z-scores against the deviations of drawn background peaks."""
    expected = np.outer(counts.sum(1), counts.sum(0)) / counts.sum()

    def raw(peaks):
        return (counts[:, peaks] @ hits) / (expected[:, peaks] @ hits) - 1

    background = np.array([raw(draw_background()) for _ in range(100)])
    return (raw(np.arange(len(hits))) - background.mean(0)) / background.std(0, ddof=1)


def test_deviations_equal_those_from_drawn_backgrounds(atac, matches):
    found = smo.tl.motif_deviations(atac, matches=matches)
    assert found["MA0139.1"][:50].mean() > found["MA0139.1"][50:].mean() + 1.5
    counts, rng = atac.X.toarray(), np.random.default_rng(0)
    bins = background_bins(matches.peaks["gc"].to_numpy(), counts.sum(0))
    order, sizes = np.argsort(bins), np.bincount(bins)
    common = np.flatnonzero(matches.hits.getnnz(0) > 50)[:20]
    expected = sampled_deviations(
        counts,
        matches.hits[:, common].toarray(),
        lambda: order[(sizes.cumsum() - sizes)[bins] + rng.integers(sizes[bins])],
    )
    assert np.corrcoef(found.iloc[:, common].to_numpy().ravel(), expected.ravel())[0, 1] > 0.98
    assert found.iloc[:, common].to_numpy().std() == pytest.approx(expected.std(), rel=0.05)


def test_deviations_are_nan_without_counts_or_peaks(atac, matches):
    counts = atac.X.toarray()
    counts[0] = 0
    adata = ad.AnnData(counts, var=matches.peaks.copy())
    adata.varm["own"] = pd.DataFrame({"some": CHOSEN, "none": False}, index=adata.var_names)
    found = smo.tl.motif_deviations(adata, matches="own")
    assert found["some"].isna().tolist() == [True] + [False] * 199
    assert found["none"].isna().all()


def test_deviations_on_chromvars_example(real_data):
    from scipy.spatial import KDTree

    adata = ad.read_h5ad(real_data / "chromvar_mini.h5ad")
    counts, rng = adata.X.toarray(), np.random.default_rng(0)
    traits = np.column_stack([np.log(counts.sum(0)), adata.var["gc"]])
    traits = traits @ np.linalg.inv(np.linalg.cholesky(np.cov(traits.T))).T
    alike = KDTree(traits).query(traits, 50)[1]
    expected = sampled_deviations(
        counts, adata.varm["motif_match"].to_numpy(float), lambda: alike[np.arange(1000), rng.integers(50, size=1000)]
    )
    found = smo.tl.motif_deviations(adata, matches="motif_match")
    assert np.corrcoef(found.to_numpy().ravel(), expected.ravel())[0, 1] > 0.95
