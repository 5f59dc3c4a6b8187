"""The ``simvi-mo`` command. Nothing heavy is imported until a command needs it."""

import logging
import sys
import time
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from simvi_mo.cli.parser import build_parser
from simvi_mo.errors import InputError, TrainingError

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and give its exit code."""
    args = build_parser().parse_args(argv)
    try:
        with _progress_lines(quiet=args.quiet), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # addressed to programmers
            module, function = args.action.split(":")
            getattr(import_module(f"simvi_mo.cli.{module}"), function)(args)
    except KeyboardInterrupt:
        print("simvi-mo: interrupted", file=sys.stderr)
        return INTERRUPTED
    except Exception as error:
        if args.traceback:
            raise
        print(f"simvi-mo: error: {' '.join(_describe(error, args).splitlines())}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    return 0


def _describe(error: Exception, args: Namespace) -> str:
    if isinstance(error, InputError | TrainingError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        loaded = (
            getattr(args, "backed", None) is False and args.input and args.input.suffix in (".h5ad", ".h5mu", ".zarr")
        )
        return f"Out of memory. {'Try --backed, which leaves the matrices on disk' if loaded else 'Use fewer cells'}."
    return f"{type(error).__name__}: {error} (unexpected; --traceback shows where it arose)"


@contextmanager
def _progress_lines(*, quiet: bool) -> Iterator[None]:
    logger, handler, start = logging.getLogger("simvi_mo"), logging.StreamHandler(), time.time()

    def stamp(record: logging.LogRecord) -> bool:
        record.elapsed = record.created - start
        return True

    handler.addFilter(stamp)
    handler.setFormatter(logging.Formatter("[%(elapsed)4.0f s] %(message)s"))
    level, propagate = logger.level, logger.propagate
    logger.propagate = False  # a dependency may give the root logger a handler, which would repeat each line
    logger.setLevel(logging.WARNING if quiet else logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
