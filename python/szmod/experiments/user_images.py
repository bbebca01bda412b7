"""Loads the images specified on the command line."""

import mimetypes
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from szmod.experiments.datasets import MAX_BYTES, LabeledImages, select_images


def load_images(path: Path, selection: slice) -> tuple[LabeledImages, list[str]]:
    """Returns the selected images and their names, from an .npz file or class subdirectories."""
    return _read_directory(path, selection) if path.is_dir() else _read_npz(path, selection)


def _read_npz(path: Path, selection: slice) -> tuple[LabeledImages, list[str]]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            if not {"images", "labels"} <= set(arrays):
                raise ValueError(f"it has {list(arrays)}")
            images, labels = np.asarray(arrays["images"]), np.asarray(arrays["labels"])
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise ValueError(
            f"'{path}' must be a valid .npz file with the arrays 'images' and 'labels', "
            f"or a directory: {error}"
        ) from error
    if images.ndim not in (3, 4) or images.size == 0 or len(images) != labels.size:
        raise ValueError(
            f"'{path}' must contain a stack of images and one label for each, "
            f"got images of shape {images.shape} and labels of shape {labels.shape}"
        )
    if labels.dtype.kind not in "biuf" or not all(
        label >= 0 and label % 1 == 0 for label in labels.ravel().tolist()
    ):
        raise ValueError(
            f"'{path}' must contain non-negative integer labels, got {np.unique(labels)}"
        )
    names = list(map(str, select_images(range(len(images)), selection)))
    selected_labels = torch.from_numpy(labels.reshape(-1)[selection].astype(np.int64))
    return LabeledImages(
        _move_channels_first(_convert_to_uint8(path, images[selection])), selected_labels
    ), names


def _convert_to_uint8(path: Path, images: NDArray[Any]) -> NDArray[np.uint8]:
    requirement = f"'{path}' must contain images of integers from 0 to 255 or floats from 0 to 1"
    if images.dtype.kind not in "biuf":
        raise ValueError(f"{requirement}, got {images.dtype}")
    max_value = 255 if images.dtype.kind in "iu" else 1
    if not 0 <= images.min() <= images.max() <= max_value:
        raise ValueError(f"{requirement}, got {images.dtype} from {images.min()} to {images.max()}")
    pixel_values = (
        images if max_value == 255 else np.rint(np.multiply(images, 255, dtype=np.float32))
    )
    return pixel_values.astype(np.uint8, copy=False)


def _move_channels_first(images: NDArray[np.uint8]) -> torch.Tensor:
    tensor = torch.from_numpy(images)
    if tensor.ndim == 3:
        return tensor[:, None]
    return tensor.permute(0, 3, 1, 2) if tensor.shape[3] <= 4 < tensor.shape[1] else tensor


def _read_directory(directory: Path, selection: slice) -> tuple[LabeledImages, list[str]]:
    """Labels are the subdirectories' indices in sorted order, or their names if all are numeric."""
    class_directories = sorted(
        path for path in directory.iterdir() if path.is_dir() and _is_visible(path, directory)
    )
    has_numeric_names = all(path.name.isdecimal() for path in class_directories)
    # Include image formats that Pillow cannot open, so that they raise instead of being skipped.
    suffixes = {
        suffix
        for suffix, image_format in Image.registered_extensions().items()
        if image_format in Image.OPEN
    }
    suffixes |= {
        suffix
        for suffix, image_format in mimetypes.types_map.items()
        if image_format.startswith("image/")
    }
    files = [
        (path, int(parent.name) if has_numeric_names else label)
        for label, parent in enumerate(class_directories)
        for path in sorted(parent.rglob("*"))
        if path.suffix.lower() in suffixes and _is_visible(path, parent) and not path.is_dir()
    ]
    if not files:
        raise ValueError(
            f"'{directory}' has no images in subdirectories; expected one for each class"
        )
    paths, labels = zip(*select_images(files, selection), strict=True)
    names = [path.relative_to(directory).as_posix() for path in paths]
    return LabeledImages(_read_image_files(paths), torch.tensor(labels)), names


def _is_visible(path: Path, directory: Path) -> bool:
    return not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(directory).parts)


def _read_image_files(paths: tuple[Path, ...]) -> torch.Tensor:
    """Returns one channel if all images are grayscale, and RGB otherwise."""
    images: list[NDArray[np.uint8]] = []
    for path in paths:
        images.append(image := _read_image_file(path))
        if image.shape[:2] != images[0].shape[:2]:
            raise ValueError(
                f"images must have equal sizes, but '{paths[0]}' is {_format_size(images[0])} "
                f"and '{path}' is {_format_size(image)}"
            )
        if image.size * len(paths) > MAX_BYTES:
            raise ValueError(
                f"{len(paths):,} images of {_format_size(image)} have more than "
                f"{MAX_BYTES:,} values; select a subset with --first and --count"
            )
    return torch.from_numpy(np.stack(np.broadcast_arrays(*images))).permute(0, 3, 1, 2)


def _read_image_file(path: Path) -> NDArray[np.uint8]:
    """Returns height x width x channels, with the EXIF orientation applied."""
    try:
        with Image.open(path) as image_file:
            image = ImageOps.exif_transpose(image_file)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"'{path}' cannot be read: {error}") from error
    if image.mode.startswith(("I", "F")):
        raise ValueError(f"'{path}' must have 8 bits per channel, got mode {image.mode}")
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    return np.atleast_3d(np.asarray(image.convert(mode), np.uint8))


def _format_size(image: NDArray[np.uint8]) -> str:
    return f"{image.shape[1]} × {image.shape[0]}"
