"""Read the text files of genomics, compressed or not."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path

from simvi_mo.errors import InputError
from simvi_mo.storage import PathLike


def read_lines(path: PathLike, kind: str) -> Iterator[str]:
    """Yield the lines of a UTF-8 file; one named ``.gz`` or ``.bgz`` is decompressed on the way."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"There is no {kind} file at {path}. Check the path.")
    opener = gzip.open if path.suffix.lower() in (".gz", ".bgz") else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as lines:
            yield from lines
    except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        raise InputError(
            f"{path} cannot be read as a {kind} file ({error}). Give the whole file as UTF-8 text, "
            "with a name that ends in .gz if, and only if, it is compressed with gzip or bgzip."
        ) from error
