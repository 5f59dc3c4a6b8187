"""The stages of a run on a sheet of samples: check all, fit to some of each, analyse each bundle, and add up."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Sequence
from functools import partial

import pandas as pd

from simvi_mo._utils.progress import logger
from simvi_mo.cli.cohort import reading
from simvi_mo.cli.cohort.bundles import FIT, Bundle, analyse, plan_in
from simvi_mo.cli.cohort.plan import PLAN, CohortPlan, pack, quotas
from simvi_mo.cli.cohort.tasks import RunEach, workers
from simvi_mo.cli.cohort.totals import cohort_results
from simvi_mo.cli.cohort.unfinished import Unfinished
from simvi_mo.cli.conditions import Conditions
from simvi_mo.cli.folder import MODEL
from simvi_mo.cli.options import fit_with_options
from simvi_mo.cli.results import Results, check_options
from simvi_mo.data.slots import read_fit
from simvi_mo.errors import InputError
from simvi_mo.fitting.annotation import WholeCohort
from simvi_mo.io.joining import Contents, Panel
from simvi_mo.io.samples import Sample, require_no_faults
from simvi_mo.tl.cell_types import numbered_groups
from simvi_mo.tl.niches import learn_niches, niche_points
from simvi_mo.vae.distributed import pick_device


def analyse_samples(args: Namespace, samples: list[Sample], unfinished: Unfinished) -> Results:
    _check_options(args)
    conditions, notes = Conditions.of_sheet(pd.concat([sample.columns for sample in samples]), args)
    with workers(args.scheduler) as run_each:
        plan = plan_in(unfinished) or _fit(args, samples, unfinished, run_each)
        replicates = conditions.replicates.sample_of if conditions and len(plan.bundles) > 1 else None
        bundles = [
            Bundle(number, [samples[at] for at in own], None if replicates is None else replicates[own])
            for number, own in enumerate(plan.bundles)
        ]
        remaining = [bundle for bundle in bundles if not unfinished.notes(bundle.step)]
        if len(remaining) < len(bundles):
            logger.info("Resuming with %s of %s bundles of sections", len(remaining), len(bundles))
        run_each(partial(analyse, args, unfinished), remaining)
    results = cohort_results(args, unfinished, plan, bundles, conditions)
    results.analysis.notes += notes
    return results


def _check_options(args: Namespace) -> None:
    for option in (option for option in ("coordinates", "labels") if getattr(args, option)):
        raise InputError(f"--{option} serves one input. Name each sample's table in the sheet's column {option}_path.")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("Each process of torchrun would analyse every sample. Start one, and use --scheduler.")
    pick_device(args.device)


def _fit(args: Namespace, samples: Sequence[Sample], unfinished: Unfinished, run_each: RunEach) -> CohortPlan:
    contents = _survey(args, samples, run_each)
    panel = Panel.of(dict(zip((sample.name for sample in samples), contents, strict=True)))
    bundles, n_cells = pack(contents, panel), [each.n_cells for each in contents]
    if args.genome and len(bundles) > 1:
        raise InputError(
            "--genome needs all cells at once, and these samples are too large for that. Leave it out, and give one "
            "of the annotated files to simvi-mo apply with --genome."
        )

    logger.info("Drawing cells for the fit from all %s", f"{sum(n_cells):,}")
    drawn = run_each(partial(reading.patches, args), list(zip(samples, quotas(contents), strict=True)))
    data = reading.joined(args, [(sample.columns, drawn.pop(0)) for sample in samples], panel, marked=False)
    check_options(data, args)
    model = fit_with_options(data, Namespace(**vars(args) | {"library_key": reading.library_key(args)}))
    fitted = read_fit(data)
    logger.info("Finding niches")
    points = niche_points(data, fitted, args.niche_scale, None)
    regions = learn_niches(data, fitted, points, args.niche_scale, args.niches, None, args.seed)

    whole = WholeCohort(sum(n_cells), numbered_groups(fitted), fitted.record.widened)
    plan = CohortPlan(panel, bundles, n_cells, whole, regions, data.n_obs)
    unfinished.begin()
    model.save(unfinished.path / MODEL)
    unfinished.finish(FIT, [MODEL], plan=PLAN.dump(plan))
    return plan


def _survey(args: Namespace, samples: Sequence[Sample], run_each: RunEach) -> list[Contents]:
    logger.info("Checking the samples")
    found = run_each(partial(reading.survey, args), samples)
    require_no_faults(args.samples, [each for each in found if isinstance(each, str)])
    return found
