"""The page, as a reader uses it in a browser."""

import re
import shutil
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from unittest.mock import patch

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from pypdf import PdfReader

import simvi_mo as smo
from simvi_mo.pl.style import CALLS
from simvi_mo.report import maps
from simvi_mo.report.blocks import Table
from simvi_mo.report.packing import Blobs

matplotlib.use("agg")
HOSTILE = [
    "<b>x</b>",
    '"><img src=x onerror=console.error(1)>',
    "</script><script>console.error(2)</script>",
    "{{7*7}}",
]
QUIET = {"progress": False}
#: Gives the mean red less blue of the painted pixels in the left and the right half of a map.
HALVES = """canvas => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height - 40);
    const sums = [0, 0];
    for (let at = 0; at < data.length; at += 4)
        sums[+((at / 4) % canvas.width > canvas.width / 2)] += data[at] - data[at + 2];
    return sums;
}"""


@pytest.fixture(scope="module")
def adata():
    adata = smo.datasets.simulate(800, 60, 0, n_proteins=0, n_sections=2, strength=1)["rna"]
    adata.var_names = [*HOSTILE, *adata.var_names[len(HOSTILE) :]]
    adata.obs["section"] = adata.obs["section"].cat.rename_categories(HOSTILE[:2])
    adata.obs[HOSTILE[0]] = adata.obs["cell_type"].cat.rename_categories({"epithelial": HOSTILE[2]})
    # One gene rises from left to right.
    x, counts = pd.Series(adata.obsm["spatial"][:, 0]).rank(pct=True), adata.X.toarray()
    counts[:, 0] = np.random.default_rng(0).poisson(20 * x**2)
    adata.X = counts
    smo.fit(adata, library_key="section", labels_key=HOSTILE[0], config=QUIET | {"epochs": 10})
    smo.tl.niches(adata, 3)
    return adata


@pytest.fixture(scope="module")
def fx(adata):
    fx = smo.spatial_effects(adata)
    fx.table.loc["gene9", ["pval", "qval"]] = np.nan
    fx.table.loc[HOSTILE[3], ["call", "r2_spatial"]] = "spill-over", 0.99
    return fx


@pytest.fixture(scope="module")
def report(adata, fx, tmp_path_factory):
    path, figures = tmp_path_factory.mktemp("report") / "report.html", plt.get_fignums()
    smo.report.write(adata, {HOSTILE[1]: fx}, path, title=HOSTILE[2], notes=HOSTILE)
    assert plt.get_fignums() == figures
    return path


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A page of 30 sections with a control, a comparison and gene links, and too little room for all maps."""
    folder = tmp_path_factory.mktemp("study")
    mdata = smo.datasets.simulate(1800, 30, 400, n_proteins=0, n_sections=30, strength=1)
    mdata["rna"].var_names = ["Ctcf", *mdata["rna"].var_names[1:]]
    mdata.obs["arm"] = np.where(mdata.obs["section"].cat.codes % 2, HOSTILE[0], "untreated")
    smo.fit(mdata, library_key="section", labels_key="cell_type", config=QUIET | {"epochs": 2})
    effects = smo.spatial_effects(mdata, "rna")

    peaks = mdata["atac"].var_names.str.extract(r"(.+):(\d+)-").to_numpy()
    rows = (f'{contig}\tx\tgene\t{at}\t{at}\t.\t+\t.\tgene_id "target{at}";\n' for contig, at in peaks)
    (folder / "genes.gtf").write_text("".join(rows))
    mdata.obs["side"] = np.where(np.asarray(mdata["atac"].obsm["true_causes"])[:, 1] > 0, "open", "closed")
    genome = smo.datasets.simulate_genome(mdata, folder / "genome.fa")
    sources = {"genome": genome, "gtf": folder / "genes.gtf", "motifs": ["MA0139.1"], "release": "JASPAR2020"}
    further = {
        "regulation": smo.tl.regulatory_workflow(mdata, groupby="side", **sources),
        "control": smo.tl.shuffled_control(mdata, "rna"),
        "comparison": smo.tl.compare(mdata, effects, sample_key="section", condition_key="arm", reference="untreated"),
    }
    with patch.multiple(maps, _MAX_VALUES=15_000, _MIN_CELLS=1500):
        return smo.report.write(mdata, {"rna": effects}, folder / "report.html", **further), effects, further


@pytest.fixture(scope="module")
def opened():
    """Opens a file offline, and checks afterwards that it asked for nothing and complained of nothing."""
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")

    @contextmanager
    def page_of(path):
        page, requests, complaints = browser.new_page(offline=True), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error.message))
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]")
        yield page
        assert not page.locator("b, img:not(figure > img)").count()
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
        assert not complaints
        page.close()

    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield page_of


def look_up(page, name, typed=None):
    page.fill("input[type=search]", typed or name)
    page.locator("#feature > h3").filter(has_text=name).wait_for()


def read(table):
    head, *rows = table.evaluate("table => [...table.rows].map(row => [...row.cells].map(cell => cell.textContent))")
    return pd.DataFrame(rows, columns=head)


def picture(page, name="effect"):
    return page.locator(f"#map-{name} canvas").evaluate("canvas => canvas.toDataURL()")


def test_names_stay_text(report):
    page = report.read_text("utf-8")
    assert "&lt;b&gt;x&lt;/b&gt;" in page
    assert "{{7*7}}" in page
    assert not any(name in page for name in HOSTILE[:3])


def test_every_feature_is_found_with_its_result_in_every_type(opened, report, fx):
    with opened(report) as page:
        assert page.locator("h1").inner_text() == HOSTILE[2]
        page.wait_for_function("() => [...document.images].every(image => image.naturalWidth)")
        assert min(page.evaluate("[...document.images].map(image => image.naturalWidth)")) > 300
        for name in [*HOSTILE, "gene5", "gene59"]:
            look_up(page, name, name.upper())
            shown, expected = (
                read(page.locator("#results table")).set_index("cell type"),
                fx.by_type.query("feature == @name"),
            )
            assert shown["result"].to_dict() == {row.cell_type: CALLS[row.call].words for row in expected.itertuples()}
            qvalues = pd.to_numeric(shown["q"].str.removeprefix("< "))[expected["cell_type"]]
            np.testing.assert_allclose(qvalues, expected["qval"], atol=0.006)
            assert page.locator("#maps canvas:visible").count() == 3
        page.fill("input[type=search]", "no such gene")
        page.get_by_text("Nothing here is named like").wait_for()
        assert page.locator("#feature").is_hidden()

        with page.expect_download() as saved:
            page.locator("a[download='niches.svg']").click()
        assert "coordinate units</text>" in saved.value.path().read_text("utf-8")

        link = page.locator("#findings a").last
        link.click()
        page.locator("#map-effect h4").filter(has_text=f"{link.inner_text()} in ").wait_for()


def test_maps_show_the_effect_where_it_is_and_zoom(opened, report):
    with opened(report) as page:
        look_up(page, HOSTILE[0])
        page.select_option("#type-choice", "-1")
        both = picture(page)
        page.select_option("#section-choice", label=HOSTILE[1])
        left, right = page.locator("#map-effect canvas").evaluate(HALVES)
        assert left < 0 < right
        left, right = page.locator("#map-measured canvas").evaluate(HALVES)
        assert right < left
        whole = picture(page)
        page.click("#zoom-in")
        assert len({both, whole, picture(page)}) == 3
        page.click("#zoom-reset")
        assert picture(page) == whole
        page.select_option("#label-choice", label="Niches")
        assert all(": " in name for name in page.locator("#map-labels .key > span").all_inner_texts())


def test_tables_sort_all_their_rows_and_filter(opened, report, adata, fx):
    with opened(report) as page:
        features, by_type = (page.locator(f"#table-{number}") for number in (0, 1))
        assert read(features.locator("table"))["result"][0] == "response"
        for extreme in (fx.table["pval"].nsmallest(50), fx.table["pval"].nlargest(50)):
            features.locator(".scroll").evaluate("box => box.scrollTop = 300")
            features.locator("th", has_text="p").filter(has_not_text="e").filter(has_not_text="R").click()
            shown = read(features.locator("table"))["p"].str.removeprefix("< ").astype(float)
            np.testing.assert_allclose(shown, extreme.clip(1e-100), rtol=0.06)
            assert features.locator(".scroll").evaluate("box => box.scrollTop") == 0
        features.get_by_text("Show more").click()
        assert read(features.locator("table"))[["feature", "p"]].iloc[-1].tolist() == ["gene9", ""]
        assert features.locator("tr.doubtful a").all_inner_texts() == [HOSTILE[3]]

        by_type.get_by_label("cell type").select_option(label=HOSTILE[2])
        by_type.get_by_label("result").select_option(label="response")
        expected = fx.by_type.query("call == 'response' and cell_type == @HOSTILE[2]")["feature"]
        assert set(read(by_type.locator("table"))["feature"]) == set(expected) != set()
        niches = read(page.locator("table", has_text="commonest types").first)
        assert niches["name"].tolist() == smo.tl.describe(adata)["name"].tolist()


def test_print_clips_no_column_slices_no_row_and_repeats_headers(opened, report):
    with opened(report) as page:
        page.set_viewport_size({"width": 720, "height": 1000})  # A4 within its margins
        page.emulate_media(media="print")
        assert page.evaluate("document.documentElement.scrollWidth") <= 720
        styles = """tables => tables.map(table => [
            table.parentNode.scrollHeight - table.parentNode.clientHeight,
            getComputedStyle(table.tHead).display,
            getComputedStyle(table.rows[1]).breakInside,
        ].join())"""
        assert set(page.locator("table").evaluate_all(styles)) == {"0,table-header-group,avoid"}
        page.locator("#table-1 p button").evaluate("more => more.click()")  # 150 rows, on several sheets
        sheets = [sheet.extract_text() for sheet in PdfReader(BytesIO(page.pdf(format="A4"))).pages]
        long_table = [text for text in sheets if len(re.findall(r"gene\d+\s+(lymphocyte|fibroblast)\s+\d", text)) > 3]
        assert len(long_table) > 1
        assert all("direction" in text for text in long_table)


def test_a_study_shows_its_sections_control_conditions_and_links(opened, study):
    path, effects, further = study
    with opened(path) as page:
        verdict = page.locator("#verdict").inner_text()
        assert "with positions shuffled" in verdict
        assert f"in {HOSTILE[0]} (15 patients) and untreated (15 patients)" in verdict
        assert "a random 1,500 of 1,800 cells" in (coverage := page.locator("#explorer").inner_text())
        assert "all 30 features can be looked up, and the 10 strongest have maps" in coverage

        look_up(page, strongest := effects.table.query("call == 'response'")["r2_spatial"].idxmax())
        assert page.locator("#section-choice option").count() == 31
        first = picture(page)
        page.select_option("#section-choice", label="section30")
        assert picture(page) != first
        row = read(page.locator("#results table", has_text="effect in untreated")).iloc[0]
        expected = further["comparison"].loc[strongest, "effect_group"]
        assert float(row[f"effect in {HOSTILE[0]}"]) == pytest.approx(expected, rel=0.06)

        look_up(page, effects.table["pval"].idxmax())
        assert "smo.pl.effect" in page.locator("#unmapped").inner_text()
        assert page.locator("#maps").is_hidden()
        link = further["regulation"].links.iloc[0]
        look_up(page, link["target"])
        assert link["peak"] in set(read(page.locator("#results table"))["peak"])


def test_effects_of_the_first_release_are_shown(opened, tmp_path):
    folder = Path(__file__).parents[1] / "formats" / "v1"
    data, effects = smo.io.read(next(folder.glob("*.h5mu"))), smo.load_effects(folder / "effects.safetensors")
    with patch("simvi_mo.report.page.checks", lambda _: []):
        smo.report.write(data, effects, tmp_path / "report.html")
    with opened(tmp_path / "report.html") as page:
        look_up(page, effects.features[0])
        assert page.locator("#map-effect canvas").is_visible()


def test_a_table_that_has_no_room_keeps_its_first_rows_and_says_so():
    frame, blobs = pd.DataFrame({"value": np.random.default_rng(0).random(20_000)}), Blobs()
    packed = Table(frame, "Values.", "All are in values.csv.").pack(blobs, 20_000)
    assert 15_000 < blobs.size <= 20_000
    assert (
        packed["whole"] == f"Only the first {packed['n_rows']:,} of 20,000 rows fit this file. All are in values.csv."
    )
