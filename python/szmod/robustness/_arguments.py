"""Checks of `sparse_attack`'s arguments."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from szmod._core.arrays import Indices, to_real_tensor
from szmod._core.validation import check_choice, check_integer, check_number, format_value
from szmod._core.weighting import Balanced, MoDo
from szmod.robustness._trials import Levels
from szmod.robustness._weights import Rule

MAX_VALUES = 2**30  # in all the images together


def check_images(images: Any) -> tuple[Tensor, Levels, bool]:
    """The images in [0, 1], their 8-bit values, and whether they came as bytes."""
    clean = to_real_tensor("images", images, MAX_VALUES)
    shape = tuple(clean.shape)
    if len(shape) != 4 or 0 in shape or (shape[3] in (1, 3, 4) and shape[1] > 4):
        raise ValueError(f"images must have shape (count, channels, height, width), got {shape}")
    dtype = (images if isinstance(images, Tensor) else np.asarray(images)).dtype
    if dtype in (torch.uint8, np.dtype(np.uint8)):
        levels = clean.byte().contiguous()
        return levels.float().div_(255), levels.cpu().numpy(), True
    clean = clean.contiguous()
    low, high = (float(end) for end in clean.aminmax())
    if not 0 <= low <= high <= 1:
        raise ValueError(
            f"images must be uint8 or lie in [0, 1], got {dtype} from {low:g} to {high:g}; "
            "let the model do any normalization"
        )
    scaled = clean.to(torch.float32, copy=True).mul_(255)
    levels = scaled.round().byte()
    largest, index = scaled.sub_(levels).abs_().flatten().max(0)
    if largest > 255 * max(torch.finfo(clean.dtype).eps / 2, 1e-6):
        raise ValueError(
            "images must hold 8-bit values, as rounding them would change every pixel; got "
            f"{255 * float(clean.flatten()[index]):.3f}/255. Pass (images * 255).round() / 255"
        )
    return clean, levels.cpu().numpy(), False


def check_classes(name: str, value: Any, count: int) -> Indices:
    numbers = to_real_tensor(name, value)
    if numbers.shape not in ((), (count,)):
        raise ValueError(
            f"{name} must hold a class number for each of the {count} images, "
            f"got shape {tuple(numbers.shape)}"
        )
    numbers = numbers.cpu().double().expand(count)
    is_integer = (numbers >= 0) & (numbers < 2**31) & (numbers == numbers.round())
    if not is_integer.all():
        raise ValueError(
            f"{name} must hold class numbers, which count from 0, got {numbers[~is_integer][0]:g}"
        )
    return numbers.long().numpy()


def check_pixel_count(pixels: Any, total: int) -> int:
    if not isinstance(pixels, float | np.floating):
        return check_integer("pixels", pixels, 1, total)
    if not 1 - 1e-6 <= pixels * total <= total:
        raise ValueError(
            f"pixels must be an integer, or a fraction from 1/{total} to 1.0, got {pixels}"
        )
    return math.floor(pixels * total + 1e-6)


def check_max_change(max_change: Any) -> int:
    levels = math.floor(min(check_number("max_change", max_change), 1) * 255 + 1e-6)
    if levels < 1 or max_change > 1:
        raise ValueError(f"max_change must be from 1/255 to 1, got {max_change}")
    return levels


def check_rule(method: str, weighting: Rule | None) -> Rule:
    check_choice("method", method, "search", "paper")
    if weighting is None:
        return Balanced(0.3) if method == "search" else MoDo(1e-3)
    if not isinstance(weighting, Rule) or (method == "paper" and isinstance(weighting, Balanced)):
        raise TypeError(
            "weighting must be szmod.MoDo, szmod.Static or, with method='search', szmod.Balanced, "
            f"got {format_value(weighting)}"
        )
    weighting.get_initial_weights(2)
    return weighting
