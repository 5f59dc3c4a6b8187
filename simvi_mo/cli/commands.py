"""The commands that analyse data. Each checks its folder first, before even the slow imports."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import simvi_mo as smo
from simvi_mo._utils.progress import logger
from simvi_mo.cli.folder import ANNOTATED, MODEL, REPORT, ResultFolder
from simvi_mo.cli.parser import build_parser
from simvi_mo.errors import InputError

if TYPE_CHECKING:
    from simvi_mo.cli.results import Results
    from simvi_mo.data.access import Data

_FILES = ("model", "input", "table", "coordinates", "labels", "genome", "gtf", "motifs", "checkpoint")


def demo(args: Namespace) -> None:
    folder = _checked_folder(args, MODEL, *ANNOTATED)
    logger.info("Simulating a tissue with RNA, peaks and proteins, and a genome with CTCF sites in responsive peaks")
    data = smo.datasets.simulate(args.cells, seed=args.seed)
    with TemporaryDirectory() as scratch:
        source, genome = Path(scratch) / "simulated.h5mu", Path(scratch) / "simulated.fa"
        smo.io.write(data, source)
        smo.datasets.simulate_genome(data, genome, seed=args.seed)
        as_run = ["run", str(source), "-o", scratch, "--genome", str(genome), "--labels-key", "cell_type"]
        options = Namespace(**vars(build_parser().parse_args(as_run)) | vars(args))
        results = _analyse(data, options, _fit(data, options))
        results.analysis.notes.append(
            "The data are simulated. CTCF sites were planted in the peaks that one hidden cause opens."
        )
        results.copied = [source, genome]
        _publish(results, folder)


def run(args: Namespace) -> None:
    if args.scheduler and not args.samples:
        raise InputError("--scheduler shares out the samples of a sheet. Give one with --samples, or leave it out.")
    folder = _checked_folder(args, MODEL, *ANNOTATED)
    if args.samples:
        _run_samples(args)
        return
    data = _read(args)
    from simvi_mo.vae.distributed import process_group

    with process_group(args.device) as rank:
        if rank:
            logger.setLevel("ERROR")
        model = _fit(data, args)
    if rank == 0:
        _publish(_analyse(data, args, model), folder)


def apply(args: Namespace) -> None:
    folder = _checked_folder(args, *ANNOTATED)
    model = smo.load(args.model.expanduser())
    data = _read(args)
    from simvi_mo.cli.options import for_transform, given_keys

    logger.info("Embedding %s cells", f"{data.n_obs:,}")
    modalities = for_transform(data, model, args)
    keys = given_keys(data, args, model.keys.spatial_key)
    model.transform(data, modalities=modalities, one_tissue=args.one_tissue, device=args.device, **keys)
    results = _analyse(data, args, None)
    results.analysis.applied_model = args.model.name
    _publish(results, folder)


def effects(args: Namespace) -> None:
    folder = _checked_folder(args)
    from simvi_mo.cli.results import of_table

    _publish(of_table(smo.io.read(args.input, backed=True), args), folder)


def _checked_folder(args: Namespace, *writes: str, inputs: Iterable[Path] = ()) -> ResultFolder:
    return ResultFolder(
        args.output, [*inputs, *(getattr(args, name, None) for name in _FILES)], writes, overwrite=args.overwrite
    )


def _read(args: Namespace) -> Data:
    logger.info("Reading %s", args.input)
    options = {name: getattr(args, name) for name in ("backed", "coordinate_columns", "decimal", "markers", "bin_size")}
    data = smo.io.read(args.input, args.coordinates, args.labels, **options)
    from simvi_mo.cli.conditions import Conditions
    from simvi_mo.cli.results import check_options

    check_options(data, args)
    Conditions.of(data, args)
    return data


def _fit(data: Data, args: Namespace) -> smo.Model:
    from simvi_mo.cli.options import fit_with_options

    return fit_with_options(data, args)


def _run_samples(args: Namespace) -> None:
    from simvi_mo.cli.cohort.unfinished import Unfinished
    from simvi_mo.io.samples import read_sheet

    samples = read_sheet(args.samples, args.decimal)
    inputs = [args.samples, *(file for sample in samples for file in sample.files.values())]
    folder, unfinished = _checked_folder(args, MODEL, *ANNOTATED, inputs=inputs), Unfinished(args, samples)
    from simvi_mo.cli.cohort.command import analyse_samples

    _publish(analyse_samples(args, samples, unfinished), folder)
    unfinished.remove()


def _analyse(data: Data, args: Namespace, model: smo.Model | None) -> Results:
    from simvi_mo.cli.results import of_modalities

    results = of_modalities(data, args, control=model is not None and args.shuffled_control)
    results.model = model
    return results


def _publish(results: Results, folder: ResultFolder) -> None:
    logger.info("Writing the results and the report")
    with folder.writing() as staged:
        results.write(staged)
    print(*results.summary(), f"Open {folder.path / REPORT}", sep="\n")
