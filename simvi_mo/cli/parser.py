"""Commands and their options."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from simvi_mo.version import __version__

_INPUT = (
    "an .h5ad or .h5mu file, a zarr store, a 10x matrix, a Stereo-seq GEM or GEF file, a table of cells by markers, "
    "or a 10x, Visium, Xenium, CosMx, MERSCOPE or steinbock folder"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"simvi-mo: error: {message}. See `{self.prog} --help`.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="simvi-mo",
        description="Separate what a cell is from where it is, in any mix of spatial omics modalities.",
        epilog="Start with `simvi-mo demo`. Exit codes: 0 done, 1 failed, 2 bad input or options, 130 interrupted.",
    )
    parser.add_argument("--version", action="version", version=f"simvi-mo {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, action: str, summary: str, example: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        added = commands.add_parser(name, help=summary, description=description, epilog=f"Example: simvi-mo {example}")
        added.add_argument("-q", "--quiet", action="store_true", help="leave out the stages and the training bar")
        added.add_argument("--traceback", action="store_true", help="on an error, show where it arose")
        added.set_defaults(action=action)
        return added

    demo = command("demo", "commands:demo", "analyse a simulated multiome, from counts to motifs", "demo")
    _add_output(demo, default=Path("simvi_mo_demo"))
    demo.add_argument("--cells", type=_at_least(200), default=3000, metavar="N", help="cells (default: 3000)")
    _add_training(demo)

    run = command(
        "run",
        "commands:run",
        "fit a model, estimate spatial effects and write a report",
        "run tissue.h5ad -o results --library-key section",
    )
    source = run.add_mutually_exclusive_group(required=True)
    source.add_argument("input", nargs="?", type=Path, metavar="INPUT", help=_INPUT)
    source.add_argument(
        "--samples", type=Path, metavar="SHEET", help="in place of INPUT, a CSV file with the columns sample and path"
    )
    run.add_argument("--scheduler", metavar="ADDRESS", help="with --samples, work on the Dask cluster at this address")
    _add_output(run)
    _add_input(run)
    modalities = run.add_argument_group("modalities")
    _add_layer(modalities)
    modalities.add_argument(
        "--modality",
        action="append",
        default=[],
        metavar="KEY=PLUGIN",
        help="the plugin that reads a modality whose key does not name one; PLUGIN alone for an .h5ad (repeatable)",
    )
    modalities.add_argument("--skip", action="append", default=[], metavar="KEY", help="leave a modality out")
    training = _add_training(run)
    training.add_argument("--preset", default="default", help="'default', or 'paper' for the published model")
    meaning = "how firmly to keep space out of the intrinsic embedding (default: 15)"
    training.add_argument("--penalty-weight", type=_at_least(1), metavar="N", help=meaning)
    training.add_argument("--checkpoint", type=Path, metavar="FILE", help="save training here, and resume from it")
    _add_analysis(run).add_argument(
        "--shuffled-control",
        action="store_true",
        help="refit on shuffled positions to check the p-values, which about doubles the time",
    )

    apply = command(
        "apply",
        "commands:apply",
        "analyse new data with a saved model",
        "apply results/model.safetensors other.h5ad -o other_results",
    )
    apply.add_argument("model", type=Path, metavar="MODEL", help="model.safetensors of an earlier run")
    apply.add_argument("input", type=Path, metavar="INPUT", help=_INPUT)
    _add_output(apply)
    _add_input(apply)
    _add_layer(apply)
    _add_device(apply)
    _add_analysis(apply)

    effects = command(
        "effects",
        "commands:effects",
        "estimate spatial effects on a table of your own features",
        "effects results/annotated.h5ad morphology.csv -o morphology_results",
    )
    effects.add_argument("input", type=Path, metavar="FITTED", help="annotated.h5ad or .h5mu of an earlier run")
    effects.add_argument("table", type=Path, metavar="TABLE", help="CSV or TSV: barcodes, and a column per feature")
    _add_output(effects)
    effects.add_argument("--features", nargs="+", metavar="COLUMN", help="the columns of TABLE to use (default: all)")
    _add_decimal(effects)
    _add_predictors(effects)

    command("plugins", "plugins:list_installed", "list the installed modality plugins", "plugins")
    new = command("new-plugin", "plugins:create", "write a working plugin package", "new-plugin metabolite")
    new.add_argument("name", metavar="NAME", help="what users will call the modality")
    new.add_argument("-o", "--output", type=Path, default=Path(), metavar="DIR", help="where to create the package")
    return parser


def _add_output(parser: argparse.ArgumentParser, default: Path | None = None) -> None:
    where = "the folder for the results" + (f" (default: {default})" if default else "")
    parser.add_argument("-o", "--output", type=Path, default=default, required=not default, metavar="DIR", help=where)
    parser.add_argument("--overwrite", action="store_true", help="replace what an earlier run wrote in DIR")
    parser.add_argument("--seed", type=_at_least(0), default=0, metavar="N", help="fixes all draws (default: 0)")


def _add_input(parser: argparse.ArgumentParser) -> None:
    files = parser.add_argument_group("reading")
    files.add_argument("--coordinates", type=Path, metavar="TABLE", help="CSV or TSV of barcodes and positions")
    files.add_argument(
        "--coordinate-columns",
        nargs="+",
        metavar="COLUMN",
        help="x, y and z in that table or else in INPUT, if not recognised",
    )
    files.add_argument("--unit", help="of the positions, such as µm, for scale bars")
    files.add_argument("--labels", type=Path, metavar="TABLE", help="CSV or TSV of barcodes and new obs columns")
    _add_decimal(files)
    files.add_argument("--markers", nargs="+", metavar="COLUMN", help="the measured columns, if INPUT is a table")
    files.add_argument(
        "--bin-size", type=_at_least(1), metavar="N", help="Stereo-seq bins (default: cells, or else 50)"
    )
    files.add_argument("--backed", action="store_true", help="leave the matrices on disk (.h5ad, .h5mu and zarr)")
    keys = parser.add_argument_group("keys")
    keys.add_argument("--library-key", metavar="COLUMN", help="the obs column of sections; no edge links two of them")
    keys.add_argument("--batch-key", metavar="COLUMN", help="the obs column of batches (default: the sections)")
    keys.add_argument("--labels-key", metavar="COLUMN", help="the obs column of known cell types")
    keys.add_argument("--spatial-key", metavar="SLOT", help="the obsm slot of the positions (default: spatial)")
    keys.add_argument("--one-tissue", action="store_true", help="skip the check for sections that share a frame")


def _add_training(parser: argparse.ArgumentParser) -> Any:
    training = parser.add_argument_group("training")
    training.add_argument("--epochs", type=_at_least(1), metavar="N", help="passes over the cells (default: by size)")
    _add_device(training)
    return training


def _add_analysis(parser: argparse.ArgumentParser) -> Any:
    analysis = parser.add_argument_group("analysis")
    analysis.add_argument("--niches", type=_at_least(2), metavar="N", help="the number of niches (default: by data)")
    analysis.add_argument(
        "--niche-scale", type=_at_least(1), metavar="CELLS", help="cells to pool for niches (default: by data)"
    )
    _add_predictors(analysis)
    for name in ("patient", "condition"):
        meaning = f"the column of {name}s, to compare two conditions (default: a sheet's column {name})"
        analysis.add_argument(f"--{name}-key", metavar="COLUMN", help=meaning)
    analysis.add_argument("--conditions", nargs=2, metavar=("REFERENCE", "GROUP"), help="which two, if there are more")
    analysis.add_argument("--genome", type=Path, metavar="FASTA", help="go on to states, their peaks and their motifs")
    analysis.add_argument("--gtf", type=Path, metavar="GTF", help="with --genome, link peaks to their nearest genes")
    analysis.add_argument("--motifs", type=Path, metavar="FILE", help="JASPAR or MEME file (default: JASPAR's newest)")
    analysis.add_argument("--taxon", default="vertebrates", help="of the JASPAR motifs (default: vertebrates)")
    return analysis


def _add_layer(group: Any) -> None:
    meaning = "the layer of counts, or raw, in every modality that has it or in the one named (default: X)"
    group.add_argument("--layer", action="append", default=[], metavar="[KEY=]LAYER", help=meaning)


def _add_device(group: Any) -> None:
    group.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")


def _add_decimal(group: Any) -> None:
    group.add_argument("--decimal", choices=".,", metavar="MARK", help="'.' or ',', where a table could mean either")


def _add_predictors(group: Any) -> None:
    meaning = "test these obs columns, or pairs such as 'CXCL12->CXCR4', in place of the surroundings as a whole"
    group.add_argument("--exposure", nargs="+", action="extend", metavar="COLUMN", help=meaning)
    group.add_argument("--covariates", nargs="+", default=[], metavar="COLUMN", help="obs columns to adjust for")


def _at_least(lowest: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"give a whole number of at least {lowest}, not {text!r}")
        return int(text)

    return whole_number
