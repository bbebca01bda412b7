"""Files that are written atomically, carry a version, and run no code when they are read."""

import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from szmod._core.files import write_atomically
from szmod._core.validation import check_path
from szmod._runtime.migrations import migrate_from_version_1

VERSION = 2
# What zipfile and torch raise for a corrupt file.
READ_ERRORS = (
    zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError, OSError, ValueError
)  # fmt: skip


def check_writable_path(name: str, path: Any) -> Path:
    resolved = check_path(name, path).resolve()
    if not resolved.parent.is_dir() or resolved.is_dir():
        raise ValueError(f"{name} must be a file in a directory that exists, got '{path}'")
    return resolved


def write_file(path: Path, kind: str, contents: dict[str, Any]) -> None:
    with write_atomically(path) as temporary, temporary.open("wb") as file:
        torch.save({"format": kind, "version": VERSION} | contents, file)


def read_file(path: Path, kind: str, make_error: Callable[[str], Exception]) -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            # torch does not verify the checksums in its own archives.
            with zipfile.ZipFile(file) as archive:
                if damaged := archive.testzip():
                    raise zipfile.BadZipFile(f"wrong checksum of {damaged}")
            file.seek(0)
            stored = torch.load(file, map_location="cpu", weights_only=True)
        except READ_ERRORS as error:
            raise make_error(f"is truncated, damaged or not a {kind}") from error
    actual = stored.get("format") if isinstance(stored, dict) else None
    if actual != kind:
        raise make_error(f"is not a {kind}" + (f", but a {actual}" if actual else ""))
    if (version := stored.get("version")) not in (1, VERSION):
        raise make_error(f"has format version {version}, but this szmod reads 1 to {VERSION}")
    return migrate_from_version_1(stored) if version == 1 else dict(stored)
