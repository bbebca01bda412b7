"""MNIST and CIFAR-10, read from their official files."""

import gzip
import io
import math
import socket
import struct
import tarfile
import zlib
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from typing import IO, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from szmod._core.files import write_atomically

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
MNIST_SHA256 = {
    "train-images-idx3-ubyte": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3-ubyte": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}
CIFAR_ARCHIVE = "cifar-10-binary.tar"
CIFAR_URL = f"https://www.cs.toronto.edu/~kriz/{CIFAR_ARCHIVE}.gz"
CIFAR_SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
CIFAR_RECORD_BYTES = 1 + 3 * 32 * 32
MAX_BYTES = 2**30  # of a decompressed file, or of the images in a directory
DOWNLOAD_TIMEOUT_SECONDS = 60


class LabeledImages(NamedTuple):
    images: Tensor  # uint8: count x channels x height x width
    labels: Tensor

    def select_with_names(self, selection: slice) -> tuple["LabeledImages", list[str]]:
        """Returns the selected images, and their indices as names."""
        indices = select_images(range(len(self.labels)), selection)
        return LabeledImages(self.images[selection], self.labels[selection]), list(
            map(str, indices)
        )


def select_images[Item](images: Sequence[Item], selection: slice) -> Sequence[Item]:
    if not images[selection]:
        raise ValueError(
            f"first must be less than the image count {len(images)}, got {selection.start}"
        )
    return images[selection]


def load_mnist(directory: str | Path, train: bool, download: bool = False) -> LabeledImages:
    prefix = "train" if train else "t10k"
    arrays = []
    for name, dimension_count in (
        (f"{prefix}-images-idx3-ubyte", 3),
        (f"{prefix}-labels-idx1-ubyte", 1),
    ):
        if download and not _list_matching_files(directory, name):
            _download_file(
                f"{MNIST_URL}{name}.gz", Path(directory, f"{name}.gz"), MNIST_SHA256[name]
            )
        arrays.append(_read_idx(_find_file(directory, name), dimension_count))
    images, labels = arrays
    if len(images) != len(labels):
        raise ValueError(
            f"'{directory}' has {len(images)} {prefix} images but {len(labels)} labels"
        )
    if len(labels) == 0 or labels.max() > 9:
        raise ValueError(
            f"'{directory}' must have {prefix} labels from 0 to 9, got {labels.unique().tolist()}"
        )
    return LabeledImages(images.unsqueeze(1), labels.long())


def load_cifar10(directory: str | Path, train: bool, download: bool = False) -> LabeledImages:
    names = [f"data_batch_{index}.bin" for index in range(1, 6)] if train else ["test_batch.bin"]
    is_extracted = all(_list_matching_files(directory, name) for name in names)
    if download and not is_extracted and not _list_matching_files(directory, CIFAR_ARCHIVE):
        _download_file(CIFAR_URL, Path(directory, f"{CIFAR_ARCHIVE}.gz"), CIFAR_SHA256)
    if not is_extracted and (archives := _list_matching_files(directory, CIFAR_ARCHIVE)):
        files = _read_archive(archives[0], names)
    else:
        files = {
            path: _read_bytes(path) for path in [_find_file(directory, name) for name in names]
        }
    # A batch truncated at a record boundary is detectable only by comparing sizes.
    expected_size = max(map(len, files.values()))
    records = torch.cat(
        [_parse_cifar_records(path, raw, expected_size) for path, raw in files.items()]
    )
    return LabeledImages(records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0].long())


def _download_file(url: str, path: Path, sha256: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT_SECONDS)  # torch.hub has no timeout parameter
    try:
        with write_atomically(path) as temporary:
            torch.hub.download_url_to_file(url, str(temporary), hash_prefix=sha256)
    except (OSError, RuntimeError, HTTPException) as error:
        raise OSError(f"could not download {url}: {error}") from error
    finally:
        socket.setdefaulttimeout(previous_timeout)


def _list_matching_files(directory: str | Path, name: str) -> list[Path]:
    # Some archivers restore MNIST's inner names, such as "train-images.idx3-ubyte".
    pattern = name.replace("-idx", "[-.]idx")
    matches = (Path(directory).glob(f"{prefix}{pattern}{suffix}") for prefix in ("", "*/", "*/*/")
             for suffix in ("", ".gz"))  # fmt: skip
    return [path for paths in matches for path in sorted(paths) if path.is_file()]


def _find_file(directory: str | Path, name: str) -> Path:
    if matches := _list_matching_files(directory, name):
        return matches[0]
    raise FileNotFoundError(
        f"found neither {name} nor {name}.gz in '{directory}'; pass the directory that "
        "contains the official binary files, or pass --download"
    )


def _read_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        # Check the magic number: browsers may decompress a download and keep its suffix.
        is_compressed = file.peek(2).startswith(b"\x1f\x8b")
        source, contents = gzip.GzipFile(fileobj=file) if is_compressed else file, io.BytesIO()
        try:
            while contents.tell() <= MAX_BYTES and (chunk := source.read(2**20)):
                contents.write(chunk)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"'{path}' is truncated or corrupt: {error}") from error
    if contents.tell() > MAX_BYTES:
        raise ValueError(f"'{path}' exceeds the limit of {MAX_BYTES:,} bytes")
    return contents.getvalue()


def _read_idx(path: Path, dimension_count: int) -> Tensor:
    raw, header_size = _read_bytes(path), 4 + 4 * dimension_count
    if len(raw) < header_size or raw[:4] != bytes([0, 0, 8, dimension_count]):
        raise ValueError(f"'{path}' is not an IDX file of bytes with {dimension_count} dimensions")
    shape = struct.unpack_from(f">{dimension_count}I", raw, 4)
    if len(raw) != header_size + math.prod(shape):
        raise ValueError(
            f"'{path}' is truncated or corrupt: shape {shape} requires "
            f"{header_size + math.prod(shape):,} bytes, but it has {len(raw):,}"
        )
    return torch.from_numpy(np.frombuffer(raw, np.uint8, offset=header_size).reshape(shape).copy())


def _read_archive(path: Path, names: list[str]) -> dict[Path, bytes]:
    try:
        with tarfile.open(fileobj=io.BytesIO(_read_bytes(path))) as archive:
            members = {Path(member.name).name: archive.extractfile(member) for member in archive}
            return {path / name: cast(IO[bytes], members[name]).read() for name in names}
    except (tarfile.TarError, KeyError) as error:
        raise ValueError(f"'{path}' is truncated or not CIFAR-10's archive: {error}") from error


def _parse_cifar_records(path: Path, contents: bytes, expected_size: int) -> Tensor:
    raw = np.frombuffer(contents, np.uint8)
    if len(raw) == 0 or len(raw) % CIFAR_RECORD_BYTES or raw[::CIFAR_RECORD_BYTES].max() > 9:
        raise ValueError(
            f"'{path}' is truncated or not in CIFAR-10's binary format: its {len(raw):,} bytes "
            f"are not records of a label from 0 to 9 and {CIFAR_RECORD_BYTES - 1} pixels"
        )
    if len(raw) < expected_size:
        raise ValueError(f"'{path}' is truncated: it has {len(raw):,} of {expected_size:,} bytes")
    return torch.from_numpy(raw.reshape(-1, CIFAR_RECORD_BYTES).copy())
