"""The archive that holds models, checkpoints and effects: arrays and JSON, never pickle."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from simvi_mo._utils.files import PathLike, atomic_write
from simvi_mo._utils.formats import Format, migrate, newest_version, require_readable
from simvi_mo.errors import InputError
from simvi_mo.version import __version__

_ARRAY, _TEXT = "__array__", "__text__"


def pack(tree: Any) -> tuple[str, dict[str, np.ndarray]]:
    """Split nested dicts and lists into JSON text and the numeric arrays that it refers to."""
    arrays: dict[str, np.ndarray] = {}

    def set_aside(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            raise TypeError(f"Cannot store a {type(value).__name__}: use NumPy arrays and JSON values.")
        if value.dtype.kind in "OUT":
            return {_TEXT: value.tolist()}
        key = f"a{len(arrays)}"
        arrays[key] = np.asarray(value, value.dtype.newbyteorder("="), order="C")
        return {_ARRAY: key}

    return json.dumps(tree, default=set_aside), arrays


def unpack(text: str, arrays: Any) -> Any:
    """Undo `pack`."""

    def restore(node: dict[str, Any]) -> Any:
        if _TEXT in node:
            return np.array(node[_TEXT], dtype=object)
        return np.asarray(arrays[node[_ARRAY]]) if _ARRAY in node else node

    return json.loads(text, object_hook=restore)


def write_archive(path: PathLike, kind: Format, tree: Any) -> None:
    """Write one safetensors file that carries its kind and format version."""
    text, arrays = pack(tree)
    # As a tensor, since the header's size is capped and cell names can exceed it.
    arrays["json"] = np.frombuffer(text.encode(), np.uint8)
    header = {"kind": kind, "format_version": str(newest_version(kind)), "written_by": __version__}
    header["checksum"] = _checksum(arrays)
    with atomic_write(path) as partial:
        partial.write_bytes(safetensors.numpy.save(arrays, header))


def read_archive(path: PathLike, kind: Format) -> Any:
    """Read what `write_archive` wrote, in the newest version of its format."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"There is no {kind} file at {path}. Give the path that was passed to save().")
    try:
        with safetensors.safe_open(path, "np") as archive:
            header = archive.metadata() or {}
            if header.get("kind") != kind:
                found = f"simvi_mo {header['kind']}" if "kind" in header else "other tensors"
                raise InputError(f"{path} holds {found}, not {kind}. Use load for models, load_effects for effects.")
            version = int(header["format_version"])
            require_readable(kind, version, str(path))
            arrays = {key: archive.get_tensor(key) for key in archive.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{path} is truncated or not a simvi_mo {kind} file ({error}). Copy or save it again."
        ) from error
    if header.get("checksum") != _checksum(arrays):
        raise InputError(f"{path} was damaged after it was saved. Copy or save it again.")
    return migrate(unpack(arrays["json"].tobytes().decode(), arrays), kind, version)


def _checksum(arrays: dict[str, np.ndarray]) -> str:
    return str(zlib.crc32(repr([zlib.crc32(arrays[key].ravel().data) for key in sorted(arrays)]).encode()))
