import gzip
import hashlib
import shutil
import socket
from pathlib import Path

import pytest
import torch

from szmod.experiments import datasets

IMAGES_FILE_NAME = "t10k-images-idx3-ubyte"


def compute_sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_load_mnist_reads_row_major_images(mnist_directory):
    images, labels = datasets.load_mnist(mnist_directory, False)
    assert images.shape == (20, 1, 4, 3)
    assert (
        images[2, 0, 1, 2] == (mnist_directory / IMAGES_FILE_NAME).read_bytes()[16 + 2 * 12 + 3 + 2]
    )
    assert labels.tolist() == [*range(10)] * 2


def test_load_cifar10_reads_planar_images(cifar_directory):
    images, labels = datasets.load_cifar10(cifar_directory, True)
    raw = next(cifar_directory.rglob("data_batch_2.bin")).read_bytes()
    assert images.shape == (100, 3, 32, 32)
    assert images[21, 2, 3, 4] == raw[3073 + 1 + 2 * 1024 + 3 * 32 + 4]
    assert labels.tolist() == [*range(10)] * 10


@pytest.mark.parametrize(
    ("name", "is_compressed"),
    [
        (f"{IMAGES_FILE_NAME}.gz", True),
        (f"{IMAGES_FILE_NAME}.gz", False),
        ("t10k-images.idx3-ubyte", False),
        (f"MNIST/raw/{IMAGES_FILE_NAME}", False),
    ],
)
def test_load_mnist_accepts_compressed_renamed_and_nested_files(
    mnist_directory, name, is_compressed
):
    expected, raw = (
        datasets.load_mnist(mnist_directory, False),
        (mnist_directory / IMAGES_FILE_NAME).read_bytes(),
    )
    (mnist_directory / IMAGES_FILE_NAME).unlink()
    (mnist_directory / name).parent.mkdir(parents=True, exist_ok=True)
    (mnist_directory / name).write_bytes(gzip.compress(raw) if is_compressed else raw)
    assert torch.equal(datasets.load_mnist(mnist_directory, False).images, expected.images)


@pytest.mark.parametrize(
    ("corrupt_bytes", "message"),
    [
        (lambda raw: raw[:-1], "truncated"),
        (lambda raw: gzip.compress(raw)[:-20], "truncated"),
        (lambda raw: b"<html>Not found</html>", "not an IDX file"),
        (lambda raw: b"", "not an IDX file"),
    ],
)
def test_corrupt_file_error_includes_file_name(mnist_directory, corrupt_bytes, message):
    (mnist_directory / IMAGES_FILE_NAME).write_bytes(
        corrupt_bytes((mnist_directory / IMAGES_FILE_NAME).read_bytes())
    )
    with pytest.raises(ValueError, match=f"{IMAGES_FILE_NAME}' is {message}"):
        datasets.load_mnist(mnist_directory, False)


def test_missing_or_truncated_batch_error_includes_file_name(cifar_directory):
    path = next(cifar_directory.rglob("data_batch_3.bin"))
    for length in (10 * 3073, 5000):
        path.write_bytes(path.read_bytes()[:length])
        with pytest.raises(ValueError, match=r"data_batch_3\.bin' is truncated"):
            datasets.load_cifar10(cifar_directory, True)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=r"data_batch_3\.bin"):
        datasets.load_cifar10(cifar_directory, True)


def test_mnist_download_verifies_checksums(mnist_directory, tmp_path, monkeypatch):
    server_directory = tmp_path / "server"
    server_directory.mkdir()
    for path in mnist_directory.iterdir():
        (server_directory / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    monkeypatch.setattr(datasets, "MNIST_URL", server_directory.as_uri() + "/")
    with pytest.raises(OSError, match=r"could not download .* hash"):
        datasets.load_mnist(tmp_path / "new", False, download=True)
    assert list((tmp_path / "new").iterdir()) == []

    monkeypatch.setattr(
        datasets,
        "MNIST_SHA256",
        {path.stem: compute_sha256(path) for path in server_directory.iterdir()},
    )
    expected = datasets.load_mnist(mnist_directory, False).images
    assert torch.equal(datasets.load_mnist(tmp_path / "new", False, download=True).images, expected)
    shutil.rmtree(server_directory)
    assert torch.equal(datasets.load_mnist(tmp_path / "new", False, download=True).images, expected)


def test_load_cifar10_downloads_and_reuses_archive(cifar_directory, tmp_path, monkeypatch):
    archive = Path(shutil.make_archive(tmp_path / "served", "gztar", cifar_directory))
    monkeypatch.setattr(datasets, "CIFAR_URL", archive.as_uri())
    monkeypatch.setattr(datasets, "CIFAR_SHA256", compute_sha256(archive))
    expected, directory = datasets.load_cifar10(cifar_directory, True).images, tmp_path / "new"
    assert torch.equal(datasets.load_cifar10(directory, True, download=True).images, expected)
    archive.unlink()
    assert torch.equal(datasets.load_cifar10(directory, True).images, expected)

    (downloaded_archive,) = directory.iterdir()
    downloaded_archive.write_bytes(downloaded_archive.read_bytes()[:100_000])
    with pytest.raises(ValueError, match=r"tar\.gz' is truncated"):
        datasets.load_cifar10(directory, True)


def test_download_times_out_on_unresponsive_server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(datasets, "DOWNLOAD_TIMEOUT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setattr(datasets, "MNIST_URL", f"http://127.0.0.1:{server.getsockname()[1]}/")
        with pytest.raises(OSError, match=r"could not download .* timed out"):
            datasets.load_mnist(tmp_path, False, download=True)
    assert socket.getdefaulttimeout() is None


def test_decompressed_size_above_limit_raises(mnist_directory, monkeypatch):
    monkeypatch.setattr(datasets, "MAX_BYTES", 1000)
    (mnist_directory / IMAGES_FILE_NAME).write_bytes(gzip.compress(bytes(1001)))
    with pytest.raises(ValueError, match="limit of 1,000 bytes"):
        datasets.load_mnist(mnist_directory, False)
