"""The cache of plans, sources and libraries that all processes share."""

import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import torch
from filelock import FileLock

import szmod_ext
from szmod._core.files import write_atomically

_COMPILER_DIRECTORY = Path(__file__).parents[1]


def get_cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "szmod")
    return Path(os.environ.get("SZMOD_CACHE_DIR") or default)


@functools.cache
def _hash_compiler_sources() -> bytes:
    files = [*szmod_ext.HEADERS.rglob("*.h"), *_COMPILER_DIRECTORY.rglob("*.py")]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).digest()


def compute_cache_key(*inputs: object) -> str:
    """Hashes `inputs` with torch's version and the sources of the compiler."""
    text = repr((torch.__version__, inputs)).encode()
    return hashlib.sha256(_hash_compiler_sources() + text).hexdigest()[:32]


def get_or_build_file(name: str, write_file: Callable[[Path], object]) -> Path:
    """The path of a cached file. If it is missing, one process writes it while the others wait."""
    path = get_cache_directory() / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                with write_atomically(path) as temporary_path:
                    write_file(temporary_path)
    return path
