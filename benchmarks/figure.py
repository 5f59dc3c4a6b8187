"""Draw docs/figures/overview.png: SIMVI_MO_DATA=FOLDER python benchmarks/figure.py.

The cortex is from Wang et al. (2018), as distributed with BASS; its labels are not used. The breast tumour and its cell
types are from Janesick et al. (2023) and 10x Genomics. The gene is its strongest response to a named driver.
"""

import io
import json
import os
from pathlib import Path

import matplotlib
from matplotlib import pyplot as plt
from PIL import Image

import simvi_mo as smo

PATH = Path(__file__).parents[1] / "docs" / "figures" / "overview.png"


def main():
    matplotlib.use("agg")
    folder = Path(os.environ["SIMVI_MO_DATA"])
    cortex, tumour = (smo.io.read(folder / f"{name}.h5ad") for name in ("starmap_mpfc", "xenium_breast"))
    smo.fit(cortex, library_key="section")
    smo.tl.niches(cortex)
    smo.fit(tumour)
    effects = smo.spatial_effects(tumour, by="cell_type")
    gene = (
        effects.by_type.query("call == 'response' and driver != 'unexplained'")
        .nlargest(1, "r2_spatial")["feature"]
        .item()
    )

    figure, axes = plt.subplot_mosaic("aa;bc", figsize=(9, 6.2), height_ratios=[1, 2], layout="constrained")
    smo.pl.niches(cortex, ax=axes["a"]).set_title("Niches, found without labels", fontsize=11)
    smo.pl.effect(tumour, effects, gene, ax=[axes["b"], axes["c"]])
    drawn = io.BytesIO()
    figure.savefig(drawn, dpi=130, bbox_inches="tight")
    Image.open(drawn).convert("RGB").quantize(256, dither=Image.Dither.NONE).save(PATH, optimize=True)
    print(json.dumps({"gene": gene, "kb": round(PATH.stat().st_size / 1000)}))


if __name__ == "__main__":
    main()
