"""Turn a reader's complaint about a file into an error that names it."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from simvi_mo.errors import InputError


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (PermissionError, BlockingIOError) as error:
        raise InputError(f"Cannot open {path} ({error}). Check its permissions, and close it elsewhere.") from error
    except (OSError, EOFError, KeyError, TypeError, ValueError, zlib.error) as error:
        raise InputError(
            f"{path} is damaged, or is not what its name says ({type(error).__name__}: {error}). "
            "Copy or export it again."
        ) from error
