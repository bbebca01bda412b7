"""Table 1's metrics for a batch of attacked images, their summary, and a figure of examples."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from skimage.metrics import structural_similarity
from torch import Tensor

from szmod.experiments import figures
from szmod.experiments.records import Row, get_column

SSIM_WINDOW_SIZE = 7
MAX_EXAMPLES = 8


def compute_metrics(
    clean: Tensor, adversarial: Tensor, success: Tensor, first_success: Tensor
) -> list[Row]:
    """Returns one row of metrics for each pair of uint8 images."""
    distortions = map(_compute_distortion, clean.cpu().numpy(), adversarial.cpu().numpy())
    return [
        {"success": is_adversarial, "first_success": first_query} | row
        for is_adversarial, first_query, row in zip(
            success.tolist(), first_success.tolist(), distortions, strict=True
        )
    ]


def _compute_distortion(clean: NDArray[np.uint8], adversarial: NDArray[np.uint8]) -> Row:
    perturbation, ssim = (adversarial.astype(float) - clean) / 255, math.nan
    if min(clean.shape[1:]) >= SSIM_WINDOW_SIZE:
        ssim = structural_similarity(
            clean, adversarial, win_size=SSIM_WINDOW_SIZE, data_range=255, channel_axis=0
        )
    return {
        "l0_share": float(perturbation.any(0).mean()),
        "l2": float(np.linalg.norm(perturbation)),
        "ssim": float(ssim),
    }


def summarize_metrics(rows: Sequence[Row]) -> Row:
    """Skips images that were already misclassified. Means are over the successful attacks."""
    attacked = [row for row in rows if row["first_success"] != 1]
    successful = [row for row in attacked if row["success"]]
    queries = get_column(successful, "first_success")
    return {
        "images": len(attacked),
        "success": len(successful) / len(attacked) if attacked else math.nan,
        "L0 share": float(get_column(successful, "l0_share").mean()),
        "L2": float(get_column(successful, "l2").mean()),
        "SSIM": float(get_column(successful, "ssim").mean()),
        "mean queries": float(queries.mean()),
        "median queries": statistics.median(queries.tolist() or [math.nan]),
    }


def draw_examples(directory: Path, clean: Tensor, adversarial: Tensor, rows: Sequence[Row]) -> None:
    example_indices = [i for i, row in enumerate(rows) if row["success"] and row["l2"] > 0][
        :MAX_EXAMPLES
    ]
    if not example_indices:
        figures.remove_figure(directory, "examples")  # left by a previous attack
        return
    with figures.create_figure(
        directory, "examples", 0.3 + 1.05 * len(example_indices), 3.4
    ) as figure:
        axes_grid = figure.subplots(3, len(example_indices), squeeze=False)
        for panels, i in zip(axes_grid.T, example_indices, strict=True):
            perturbation = adversarial[i].float() - clean[i].float()
            views = (
                clean[i] / 255,
                adversarial[i] / 255,
                0.5 + perturbation / (2 * perturbation.abs().max()),
            )
            for axes, view in zip(panels, views, strict=True):
                rgb = view[:3] if len(view) >= 3 else view[:1].expand(3, -1, -1)
                axes.imshow(torch.permute(rgb, (1, 2, 0)).cpu().numpy(), interpolation="nearest")
                axes.set(xticks=[], yticks=[], frame_on=False)
            panels[-1].set_xlabel(f"L2 {rows[i]['l2']:.2f}")
        for axes, label in zip(
            axes_grid[:, 0], ("clean", "adversarial", "perturbation, scaled"), strict=True
        ):
            axes.set_ylabel(label)
