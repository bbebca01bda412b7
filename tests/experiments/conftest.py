"""Small data sets in the official formats, whose classes differ in brightness."""

import struct

import numpy as np
import pytest


def make_images(count, size, seed):
    labels = np.arange(count) % 10
    noise = np.random.default_rng(seed).integers(0, 60, (count, size))
    return (noise + 20 * labels[:, None]).astype(np.uint8), labels.astype(np.uint8)


@pytest.fixture
def mnist_directory(tmp_path):
    directory = tmp_path / "mnist"
    directory.mkdir()
    for prefix, count in (("train", 40), ("t10k", 20)):
        images, labels = make_images(count, 4 * 3, count)
        header = struct.pack(">4I", 0x803, count, 4, 3)
        (directory / f"{prefix}-images-idx3-ubyte").write_bytes(header + images.tobytes())
        header = struct.pack(">2I", 0x801, count)
        (directory / f"{prefix}-labels-idx1-ubyte").write_bytes(header + labels.tobytes())
    return directory


@pytest.fixture
def cifar_directory(tmp_path):
    directory = tmp_path / "cifar" / "cifar-10-batches-bin"
    directory.mkdir(parents=True)
    for seed, name in enumerate(["test_batch", *(f"data_batch_{n}" for n in range(1, 6))]):
        images, labels = make_images(20, 3072, seed)
        (directory / f"{name}.bin").write_bytes(np.column_stack([labels, images]).tobytes())
    return directory.parent
