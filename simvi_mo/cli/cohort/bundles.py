"""The step for one bundle of sections: embed its cells, estimate their effects, and keep the sums that add up."""

from __future__ import annotations

import gc
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

import simvi_mo as smo
from simvi_mo._utils.archives import write_archive
from simvi_mo._utils.progress import logger
from simvi_mo.cli.cohort.plan import PLAN, CohortPlan
from simvi_mo.cli.cohort.reading import load
from simvi_mo.cli.cohort.unfinished import Unfinished
from simvi_mo.cli.folder import MODEL
from simvi_mo.cli.options import set_unit
from simvi_mo.cli.results import effects_of_modalities, step, unused_key, write_annotated, write_cells
from simvi_mo.data.access import SAMPLE, Data
from simvi_mo.data.slots import read_fit, spare_key
from simvi_mo.effects.sample_files import write_sample_sums
from simvi_mo.effects.schema import SUMS
from simvi_mo.fitting.model import embed_new_cells
from simvi_mo.io.samples import Sample
from simvi_mo.report.analysis import Analysis
from simvi_mo.tl.earlier import repeated_problem
from simvi_mo.tl.niches import niche_points, write_niches

FIT = "fit"


@dataclass(frozen=True, eq=False)
class Bundle:
    number: int
    samples: Sequence[Sample]
    #: Each sample's number in the comparison of conditions, or -1. None if there is none to add up.
    replicates: np.ndarray | None

    @property
    def step(self) -> str:
        return f"bundle.{self.number + 1:03}"

    def __str__(self) -> str:
        first, last = self.samples[0].name, self.samples[-1].name
        return f"sample {first}" if len(self.samples) == 1 else f"samples {first} to {last}"


def plan_in(unfinished: Unfinished) -> CohortPlan | None:
    return PLAN.load(notes["plan"]) if (notes := unfinished.notes(FIT)) else None


def analyse(args: Namespace, unfinished: Unfinished, bundle: Bundle) -> None:
    """It may be run again after a worker was lost, or twice at once, with the same result."""
    unfinished.require_reachable()
    plan = plan_in(unfinished)
    assert plan is not None
    logger.info("Bundle %s of %s: %s", bundle.number + 1, len(plan.bundles), bundle)
    suffix = plan.suffix(bundle.number)
    with TemporaryDirectory(prefix=".partial-", dir=unfinished.path) as scratch:
        folder = Path(scratch)
        annotated, niche_key = _annotate(args, smo.load(unfinished.path / MODEL), plan, bundle, folder)
        notes = _estimate(args, annotated, niche_key, bundle, suffix)
        gc.collect()  # an AnnData refers to itself, and would keep its memory and its file through the next step
        files = [file.replace(unfinished.path / file.name).name for file in list(folder.iterdir())]
    unfinished.finish(bundle.step, files, **notes)


def _annotate(args: Namespace, model: smo.Model, plan: CohortPlan, bundle: Bundle, folder: Path) -> tuple[Path, str]:
    """Write the cells with their embeddings and niches. Give the file, and the column of the niches."""
    data = load(args, bundle.samples, plan.panel)
    # Each sample's frame was checked before.
    embed_new_cells(model, data, None, True, {}, args.device, spare_key(data, model.keys.spatial_key), plan.whole)
    set_unit(data, args)
    fitted, niche_key = read_fit(data), unused_key(data, "niche")
    write_niches(data, fitted, niche_points(data, fitted, args.niche_scale, None), plan.regions, niche_key, None)
    return write_annotated(data, folder, plan.suffix(bundle.number)), niche_key


def _estimate(args: Namespace, annotated: Path, niche_key: str, bundle: Bundle, suffix: str) -> dict[str, Any]:
    """Write the effects and their sums beside the annotated file, and give what the last stage must know of them."""
    gc.collect()
    # From disk, as effects take the most memory.
    analysis, folder = Analysis(smo.io.read(annotated, backed=True), {}, niche_key=niche_key), annotated.parent
    sums = effects_of_modalities(analysis, args)
    write_cells(analysis, folder, suffix)
    results, stems, outcomes = [file.name for file in folder.iterdir()], analysis.stems, {}
    for name, effects in analysis.effects.items():
        stem = f"{bundle.step}.{stems[name]}"
        outcomes[name] = files = {"effects": f"effects_{stems[name]}{suffix}.safetensors", "sums": f"{stem}.sums"}
        write_archive(folder / files["sums"], "checkpoint", SUMS.dump(sums[name]))
        if bundle.replicates is not None and (bundle.replicates >= 0).any():
            with step(analysis, f"Comparing conditions on {name}"):
                _write_replicates(analysis.data, effects, bundle, folder / f"{stem}.h5")
                files["replicates"] = f"{stem}.h5"
    return {
        "results": results,
        "outcomes": outcomes,
        "failures": analysis.failures,
        "niche_key": niche_key,
        "n_sections": analysis.n_sections,
        "n_features": sum(len(effects.features) for effects in analysis.effects.values()),
    }


def _write_replicates(data: Data, effects: smo.Effects, bundle: Bundle, path: Path) -> None:
    assert bundle.replicates is not None
    rows = pd.Index([sample.name for sample in bundle.samples]).get_indexer(data.obs[SAMPLE].astype(object))
    problem = repeated_problem(data, effects, None, None, list(effects.features))
    write_sample_sums(problem, bundle.replicates[rows], effects.params["seed"], path)
