"""Draw docs/figures/overview.png from the STARmap sections of mouse prefrontal cortex.

SIMVI_MO_DATA=FOLDER python benchmarks/figure.py

The data are from Wang et al. (2018), as distributed with BASS. Neither their cell types nor their layers are used.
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
GENE = "Etv1"  # of the strongest responses, one with a clear pattern


def main():
    matplotlib.use("agg")
    adata = smo.io.read(Path(os.environ["SIMVI_MO_DATA"]) / "starmap_mpfc.h5ad")
    smo.fit(adata, library_key="section")
    smo.tl.niches(adata, 4)
    fx = smo.spatial_effects(adata)

    figure, axes = plt.subplots(3, figsize=(9, 6), layout="constrained")
    figure.get_layout_engine().set(hspace=0.08)
    smo.pl.niches(adata, ax=axes[0]).set_title("Niches, found without labels", fontsize=11)
    smo.pl.effect(adata, fx, GENE, ax=axes[1:])
    drawn = io.BytesIO()
    figure.savefig(drawn, dpi=150, bbox_inches="tight")
    Image.open(drawn).convert("RGB").quantize(256, dither=Image.Dither.NONE).save(PATH, optimize=True)
    print(json.dumps({"gene": GENE, **fx.table.loc[GENE, ["call", "qval"]], "kb": round(PATH.stat().st_size / 1000)}))


if __name__ == "__main__":
    main()
