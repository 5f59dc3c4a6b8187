from copy import deepcopy

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from matplotlib.colors import to_hex
from matplotlib.text import Text

import simvi_mo as smo
from simvi_mo.pl import mosaic
from simvi_mo.pl.colouring import DIVERGING
from simvi_mo.pl.style import CALLS, PALETTE

matplotlib.use("agg")
FORMULA = r"$\nope{x$"  # drawing it as a formula raises


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def adata():
    adata = smo.datasets.simulate(600, 40, 0, n_proteins=0, n_sections=3, strength=1)["rna"]
    adata.var_names = [FORMULA, *adata.var_names[1:]]
    adata.obs["section"] = adata.obs["section"].cat.rename_categories({"section1": FORMULA})
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories({"epithelial": f"_{FORMULA}"})
    adata.obsm["spatial"][-1] = np.nan
    smo.fit(adata, library_key="section", config=smo.Config(epochs=3, progress=False))
    return adata


@pytest.fixture(scope="module")
def fx(adata):
    return smo.spatial_effects(adata)


@pytest.fixture
def doubtful(fx):
    """Effects whose first three features are a spill-over, a confounded one and a response, with flagged cells."""
    marked = deepcopy(fx)
    marked.table["call"] = ["spill-over", "confounded", "response"] + ["none"] * (len(fx.features) - 3)
    marked._positivity.flagged[:] = np.arange(len(fx.cells)) < 25
    marked._positivity.index[:] = np.arange(len(marked._positivity.index)) == 0
    return marked


def words(plot):
    """Draw the plot, and give its text as a reader sees it."""
    plot.figure.canvas.draw()
    return [text.get_text().replace(r"\$", "$") for text in plot.figure.findobj(Text)]


def painted(ax, adata):
    """Give the colour of each drawn cell, by its row."""
    cells = mosaic.Mosaic.of(adata, None, None).cells
    return pd.Series([to_hex(colour) for colour in ax.collections[0].get_facecolor()], cells).sort_index()


def test_sections_stand_apart_and_every_placed_cell_has_its_labels_colour(adata):
    before = adata.obsm["spatial"].copy()
    ax = smo.pl.tissue(adata, "section")
    colours = painted(ax, adata)
    assert list(colours) == [PALETTE[code] for code in adata.obs["section"].cat.codes[:-1]]
    dots = pd.DataFrame(ax.collections[0].get_offsets()).groupby(list(map(to_hex, ax.collections[0].get_facecolor())))
    low, high = dots.min().to_numpy(), dots.max().to_numpy()
    assert ((low[:, None] < high) & (high[:, None] > low)).all(2).sum() == 3  # each box meets only itself
    assert {FORMULA, "section2", "section3"} <= set(words(ax))
    np.testing.assert_array_equal(adata.obsm["spatial"], before)


def test_a_series_is_matched_by_cell_name(adata):
    values = pd.Series(np.arange(adata.n_obs, dtype=float), adata.obs_names)
    assert painted(smo.pl.tissue(adata, values[::-1]), adata).equals(painted(smo.pl.tissue(adata, values), adata))


def test_a_diverging_scale_is_centred_on_zero(adata):
    values = np.resize([0.0, -1, 9, 1], adata.n_obs)
    colours = painted(smo.pl.tissue(adata, values), adata)
    assert list(colours[:3]) == [to_hex(DIVERGING(share)) for share in (0.5, 4 / 9, 1.0)]


def test_many_cells_become_pixels_that_keep_their_place(adata, monkeypatch):
    monkeypatch.setattr(mosaic, "MAX_DOTS", 10)
    ax = smo.pl.tissue(adata, adata.obsm["spatial"][:, 1], sections="section2", diverging=False)
    image = ax.images[0].get_array()
    lightness = np.ma.masked_where(image[..., 3] == 0, image[..., :3].sum(2)).mean(1)
    assert (np.diff(lightness) < 0).all()
    left, right, bottom, top = ax.images[0].get_extent()
    xy = adata.obsm["spatial"][adata.obs["section"] == "section2"]
    assert ((xy >= [left, bottom]) & (xy <= [right, top])).all()


def test_labels_beyond_the_palette_are_pooled_and_say_so(adata):
    labels = pd.Categorical.from_codes(np.arange(adata.n_obs) % 31 - 1, list(range(30)))
    assert {"10 rarer", "no label"} <= set(words(smo.pl.tissue(adata, labels)))


def test_names_are_never_read_as_formulas(adata, fx):
    assert f"_{FORMULA}" in words(smo.pl.tissue(adata, "cell_type"))
    assert f"{FORMULA}: measured" in words(smo.pl.effect(adata, fx, FORMULA))
    assert f"_{FORMULA}" in words(smo.pl.effect_by_group(adata, fx, FORMULA, groupby="cell_type"))
    assert f"_{FORMULA}" in words(smo.pl.embedding(adata, "intrinsic", "cell_type", method="pca"))
    assert any(FORMULA in text for text in words(smo.pl.graph(adata)))
    table = pd.DataFrame({"log2fc": [1.0, -1], "pval": [0, 0.5], "qval": [0, 0.5]}, [FORMULA, "other"])
    assert FORMULA in words(smo.pl.volcano(table))


@pytest.mark.parametrize(("at", "call"), [(0, "spill-over"), (1, "confounded")])
def test_what_is_not_a_response_is_marked_in_every_plot(adata, doubtful, at, call):
    feature, mark = doubtful.features[at], CALLS[call].words
    correlation = pd.DataFrame([[0.5, -0.2, 0.1]], ["a->b"], doubtful.features[:3])
    for plot in (
        smo.pl.effect(adata, doubtful, feature),
        smo.pl.effect_by_group(adata, doubtful, feature, groupby="section"),
        smo.pl.ligand_receptor(correlation, doubtful),
    ):
        assert any(feature in text and mark in text for text in words(plot))
    for plot in (smo.pl.r2(doubtful), smo.pl.calibration(doubtful)):
        assert {f"{mark} (1)", "response (1)"} <= set(words(plot))


def test_flagged_cells_and_archetypes_are_set_apart(adata, doubtful):
    figure = smo.pl.effect(adata, doubtful, doubtful.features[2])
    colours = painted(figure.axes[1], adata)
    assert colours[:25].nunique() == 1
    assert colours[0] not in set(colours[25:])
    assert "cannot be told from identity (25)" in words(figure)
    titles = [ax.get_title() for ax in smo.pl.archetypes(adata, doubtful).axes]
    assert ["identity" in title for title in titles] == list(doubtful.archetype_positivity == 1)
    assert "25 of 600" in smo.pl.positivity(adata, doubtful).get_title()


def test_places_are_shown_with_their_id_and_name(adata):
    named = adata.copy()
    named.obs["niche"] = named.obs["cell_type"].cat.codes.astype(str)
    named.var_names = [f"{FORMULA}{at}" for at in range(named.n_vars)]
    names = smo.tl.describe(named, "niche")["name"]
    assert FORMULA in names.iloc[0]
    assert {f"{key}: {name}" for key, name in names.items()} <= set(words(smo.pl.niches(named)))

    fx = smo.spatial_effects(named, by="cell_type", features=[0])
    titles = [f"{key}: {name}" for key, name in smo.tl.describe(named, fx)["name"].items()]
    shown = " ".join(words(smo.pl.archetypes(named, fx))).replace("\n", " ")
    assert all(title in shown for title in titles)
    plot = smo.pl.effect_by_group(named, fx, fx.features[0], groupby="section", archetype="A2")
    assert f"effect of archetype {titles[1]}" in [text.replace("\n", " ") for text in words(plot)]


def test_places_are_drawn_after_the_matrix_is_gone(adata, fx):
    emptied = adata.copy()
    emptied.obs["niche"], emptied.X = emptied.obs["section"].cat.codes, None
    assert {"0", "1", "2"} <= set(words(smo.pl.niches(emptied)))
    assert smo.pl.archetypes(emptied, fx).axes[0].get_title().splitlines()[0] == "A1"


def test_intervals_are_those_of_by_group(adata, fx):
    (ax,) = smo.pl.effect_by_group(adata, fx, "gene1", groupby="section", archetype="A2").axes
    expected = fx.by_group("section", ["gene1"]).query("archetype == 'A2' and note == ''")
    drawn = sorted((line[0, 1], *line[:, 0]) for lines in ax.collections for line in lines.get_segments())
    np.testing.assert_allclose(np.array(drawn)[:, 1:], expected[["lower", "upper"]])


def test_several_interval_panels_share_the_width(adata, fx):
    figure = smo.pl.effect_by_group(adata, fx, fx.features[1:5], groupby="cell_type")
    figure.canvas.draw()
    assert min(ax.get_position().width for ax in figure.axes) > 0.15


def test_a_rare_group_does_not_set_the_axis_and_only_clear_intervals_are_responses(adata, doubtful, monkeypatch):
    feature = doubtful.features[2]
    table = doubtful.by_group("section", [feature]).query("archetype == 'A2'")
    table = table.assign(effect=[1, 0.1, 3], lower=[0.5, -0.4, -40], upper=[1.5, 0.6, 46], confounded=False)
    monkeypatch.setattr(doubtful, "by_group", lambda *_: table)
    (ax,) = smo.pl.effect_by_group(adata, doubtful, feature, groupby="section", archetype="A2").axes
    assert -1 < ax.get_xlim()[0] < -0.4 < 1.5 < ax.get_xlim()[1] < 2
    assert [list(line.get_xdata()) for line in ax.lines if line.get_color() == CALLS["response"].colour] == [[1]]


def test_overviews_count_the_calls_of_each_pair(fx):
    rows = [
        ["T", "response", FORMULA, "up", ""],
        ["T", "response", FORMULA, "up", ""],
        ["T", "response", FORMULA, "down", ""],
        ["B", "response", "unexplained", "", ""],
        ["B", "spill-over", "unexplained", "", "T"],
        ["B", "none", "unexplained", "", "T"],
    ]
    marked = deepcopy(fx)
    marked.by_type = pd.DataFrame(rows, columns=["cell_type", "call", "driver", "direction", "spill_source"])

    def counts(ax):
        assert words(ax)
        across, down = ([label.get_text() for label in axis.get_ticklabels()] for axis in (ax.xaxis, ax.yaxis))
        return {
            (down[y], across[x].replace(r"\$", "$")): text.get_text()
            for text in ax.texts
            for x, y in [text.get_position()]
        }

    assert counts(smo.pl.types_by_drivers(marked)) == {("T", FORMULA): "↑2\n↓1", ("B", "unexplained"): "1"}
    assert counts(smo.pl.spill_over(marked)) == {("B", "T"): "1"}
    assert "no features called spill-over" in words(smo.pl.spill_over(fx))


def test_a_scale_bar_is_as_long_as_it_says_and_niches_have_colours_of_their_own(adata):
    named = adata.copy()
    named.obs["niche"], named.uns["spatial_unit"] = named.obs["section"].cat.codes, "µm"
    ax = smo.pl.niches(named)
    assert f"{np.ptp(ax.lines[0].get_xdata()):,.0f} µm" in words(ax)
    assert not set(painted(ax, adata)) & set(PALETTE)


def test_the_huber_line_and_the_quantiles_are_drawn_where_they_belong(fx):
    x, y = smo.pl.r2(fx).lines[0].get_data()
    np.testing.assert_allclose(y, fx.huber[0] * x + fx.huber[1])
    uniform = deepcopy(fx)
    uniform.table["pval"] = (np.arange(len(fx.features))[::-1] + 0.5) / len(fx.features)
    np.testing.assert_allclose(*smo.pl.calibration(fx, uniform).collections[-1].get_offsets().T)


def test_a_logo_is_as_tall_as_its_information():
    counts = np.array([[1e6, 1, 1e6], [0, 1, 0], [0, 1, 0], [0, 1, 1e6]])
    boxes = [patch.get_path().get_extents() for patch in smo.pl.logo(smo.tl.Motif("M1", FORMULA, counts)).patches]
    tops = [max(box.y1 for box in boxes[at : at + 4]) for at in (0, 4, 8)]
    np.testing.assert_allclose(tops, [2, 0, 1], atol=0.01)


def test_the_motif_volcano_has_a_logo_for_each_significant_family():
    numbers = {"log2_enrichment": [2, 2, 0], "pval": [1e-9, 1e-8, 0.5], "qval": [1e-8, 1e-7, 0.5]}
    table = pd.DataFrame(numbers | {"leads_family": [True, False, True]}, ["MA0139.1", "MA1102.2", "MA0035.4"])
    _, logo = smo.pl.motif_volcano(table, release="JASPAR2020").axes
    assert "CTCF (MA0139.1)" in logo.get_title()


def test_the_graph_has_the_fits_edges(adata):
    edges = smo.pl.graph(adata, section="section2").collections[1].get_segments()
    assert len(edges) == adata.obsp["simvi_mo_connectivities"][(adata.obs["section"] == "section2").to_numpy()].nnz


def test_given_axes_are_used_and_no_setting_changes(adata, fx, small_model):
    settings = dict(matplotlib.rcParams)
    figure, axes = plt.subplots(2, 2)
    assert smo.pl.training(small_model, ax=axes[0]) is figure
    assert smo.pl.effect(adata, fx, "gene1", ax=axes[1]) is figure
    np.testing.assert_array_equal(axes[0, 0].lines[1].get_ydata(), small_model.history["validation"])
    assert plt.get_fignums() == [figure.number]
    assert dict(matplotlib.rcParams) == settings


def test_mistakes_name_the_remedy(adata, fx, small_tissue):
    for plot, says in [
        (lambda: smo.pl.niches(adata), "tl.niches"),
        (lambda: smo.pl.tissue(small_tissue, "region"), "smo.fit"),
        (lambda: smo.pl.tissue(adata, "region", sections="sektion2"), "Did you mean 'section2'"),
        (lambda: smo.pl.effect(adata, fx, "Gene1"), "Did you mean 'gene1'"),
        (lambda: smo.pl.effect(adata, fx, "gene1", ax=plt.gca()), "2 panels"),
        (lambda: smo.pl.volcano(fx.table), "tl.differential"),
    ]:
        with pytest.raises(smo.InputError, match=says):
            plot()
