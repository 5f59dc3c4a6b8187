"""Write a file whole or not at all, and read lines of text."""

import gzip
import os
import re
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from simvi_mo.errors import InputError

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a temporary file name that replaces `path` only when the block succeeds."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give a file name, such as {path / 'result'}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}{path.suffix}")
    try:
        if path.exists():
            partial.touch(path.stat().st_mode & 0o777 | 0o600)  # a private file stays private
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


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


def file_stems(names: Iterable[str]) -> dict[str, str]:
    """Give each name a part of a file name that is harmless, and distinct on any file system."""
    stems: dict[str, str] = {}
    for name in names:
        stem = plain = re.sub(r"\W+", "_", name).strip("_")[:40] or "unnamed"
        number = 1
        while stem.lower() in map(str.lower, stems.values()):
            number += 1
            stem = f"{plain}_{number}"
        stems[name] = stem
    return stems
