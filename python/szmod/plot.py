"""Plots of results. Each function draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Sequence, Sized
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator

from szmod._api.results import Front, Result
from szmod._core.arrays import Floats, to_real_tensor
from szmod._core.validation import format_value
from szmod.metrics import _to_objective_matrix, hypervolume
from szmod_ext import MAX_OBJECTIVES

__all__ = ["convergence", "front", "weights"]

_Names = Sequence[str] | None


class _ParallelAxes(LineCollection):
    """Parallel axes that store their ranges, so that a second front has the same scale."""

    def __init__(self, values: Floats) -> None:
        super().__init__([[(m, 0), (m, 1)] for m in range(values.shape[1])], colors="0.2")
        self.set(linewidth=0.8, zorder=3)
        self.low, self.high = values.min(0), values.max(0)

    def compute_polylines(self, values: Floats) -> Any:
        heights = (values - self.low) / np.where(self.high > self.low, self.high - self.low, 1)
        return np.stack(np.broadcast_arrays(np.arange(len(self.low)), heights), axis=-1)


def front(
    result: Any,
    *,
    names: _Names = None,
    label: str | None = None,
    reference: Any = None,
    ax: Any = None,
) -> Any:
    """Plots a front: a scatter plot for two or three objectives, parallel coordinates for more.

    Args:
        result: A `Front`, a pymoo result, or objective values of shape `(points, M)`.
        names: The M objective names. The default is `f0`, `f1` and so on.
        label: The front's legend entry. None adds no legend.
        reference: A reference front, in any form of `result`, drawn in gray in the background.
        ax: The axes to draw on, which must be 3D if and only if M is 3. None creates a figure.

    Returns:
        The matplotlib axes.

    Raises:
        TypeError: If `result` or `reference` is not an array of real numbers, or `ax` is not
            matplotlib axes.
        ValueError: If `result` is not a matrix of 2 to 1,024 objectives and at most 2**27
            elements, or if `names`, `reference` or `ax` does not match M.
        NonFiniteError: If `result` or `reference` contains NaN or infinity.

    Example:
        >>> import matplotlib.pyplot as plt
        >>> import szmod
        >>> ax = szmod.plot.front([[0.0, 1.0], [0.5, 0.2]], names=["cost", "error"])
        >>> ax.get_xlabel(), ax.get_ylabel()
        ('cost', 'error')
        >>> plt.close(ax.figure)
    """
    points = _to_objective_matrix("result", result)
    objective_count = points.shape[1]
    reference_points = (
        points[:0] if reference is None else _to_objective_matrix("reference", reference)
    )
    if not 2 <= objective_count <= MAX_OBJECTIVES:
        raise ValueError(
            f"result must have 2 to {MAX_OBJECTIVES} objectives, got shape {points.shape}"
        )
    if reference_points.shape[1] != objective_count:
        raise ValueError(
            f"reference must have shape (points, {objective_count}), got {reference_points.shape}"
        )
    objective_names = _make_objective_names(names, objective_count)
    ax = _get_or_create_axes(ax, "3d" if objective_count == 3 else None)
    if objective_count > 3:
        artist = _plot_parallel_coordinates(
            ax, points, reference_points, objective_names, use_single_color=bool(label)
        )
    else:
        if len(reference_points):
            ax.plot(
                *reference_points.T, ".", color="0.75", markersize=2, zorder=0, label="reference"
            )
        artist = ax.scatter(*points.T, s=14)
        ax.set(**dict(zip(("xlabel", "ylabel", "zlabel"), objective_names, strict=False)))
    if objective_count == 3:
        for axis in (ax.xaxis, ax.yaxis, ax.zaxis):
            axis.labelpad = 8
            axis.set_major_locator(MaxNLocator(4))
        # With the view towards the ideal point, no part of a front occludes another.
        ax.view_init(elev=25, azim=45)
        ax.set_box_aspect(None, zoom=0.88)
    if label:
        # A zero-width space keeps matplotlib from hiding a label that starts with an underscore.
        artist.set_label("\u200b" * str(label).startswith("_") + _escape_mathtext(label))
        ax.legend(frameon=False)
    return ax


def convergence(result: Front | Result, *, names: _Names = None, ax: Any = None) -> Any:
    """Plots a front's hypervolume against evaluations, or a run's objectives against steps.

    The hypervolume is relative to its final value, and is an estimate above four objectives.

    Args:
        result: A `Front`, or a `Result` of `minimize`.
        names: The M objective names for the legend of a `Result`. Ignored for a `Front`.
        ax: The 2D axes to draw on. None creates a figure.

    Returns:
        The matplotlib axes.

    Raises:
        TypeError: If `result` is neither a `Front` nor a `Result` with a history, or `ax` is not
            matplotlib axes.
        ValueError: If a `Front` has an empty history, `names` does not have M entries, or `ax`
            is 3D.

    Example:
        >>> import matplotlib.pyplot as plt
        >>> import szmod
        >>> def fn(x):
        ...     return x @ x, (x - 1) @ (x - 1)
        >>> result = szmod.minimize(fn, [2.0, 3.0], lr=0.1, steps=5, seed=0)
        >>> ax = szmod.plot.convergence(result)
        >>> ax.get_ylabel(), len(ax.lines)
        ('objective', 2)
        >>> plt.close(ax.figure)
    """
    if isinstance(result, Result):
        return _plot_history(result, "fun", "objective", names, ax)
    if not isinstance(result, Front):
        raise TypeError(f"result must be a Front or a Result, got {format_value(result)}")
    if not result.history:
        raise ValueError(f"result.history is empty: {result.message}")
    evaluation_counts = [nfev for nfev, _ in result.history]
    fronts = [_to_objective_matrix("result", objectives) for _, objectives in result.history]
    low, extent = fronts[-1].min(0), np.ptp(fronts[-1], axis=0)
    reference_point, samples = np.full(len(low), 1.1), None if len(low) <= 4 else 4096
    normalized_fronts = ((points - low) / np.where(extent > 0, extent, 1) for points in fronts)
    volumes = [
        hypervolume(points, reference_point, samples=samples) for points in normalized_fronts
    ]
    ax = _get_or_create_axes(ax)
    ax.plot(evaluation_counts, np.divide(volumes, volumes[-1] or 1), marker=".")
    ax.set(xscale="log", xlabel="evaluations", ylabel="hypervolume, relative to the last")
    return ax


def weights(result: Result, *, names: _Names = None, ax: Any = None) -> Any:
    """Plots the weight of each objective against steps.

    Args:
        result: A `Result` of `minimize`.
        names: The M objective names for the legend. The default is `f0`, `f1` and so on.
        ax: The 2D axes to draw on. None creates a figure.

    Returns:
        The matplotlib axes.

    Raises:
        TypeError: If `result` is not a `Result` with a history, or `ax` is not matplotlib axes.
        ValueError: If `names` does not have M entries, or `ax` is 3D.

    Example:
        >>> import matplotlib.pyplot as plt
        >>> import szmod
        >>> def fn(x):
        ...     return x @ x, (x - 1) @ (x - 1)
        >>> result = szmod.minimize(fn, [2.0, 3.0], lr=0.1, steps=5, seed=0)
        >>> ax = szmod.plot.weights(result, names=["cost", "error"])
        >>> [text.get_text() for text in ax.get_legend().get_texts()]
        ['cost', 'error']
        >>> plt.close(ax.figure)
    """
    ax = _plot_history(result, "weights", "weight", names, ax)
    ax.set(yscale="linear", ylim=(-0.02, 1.02))
    return ax


def _plot_history(result: Any, field: str, y_label: str, names: _Names, ax: Any) -> Any:
    if not isinstance(result, Result) or result.history is None:
        raise TypeError(f"result must be a Result of minimize, got {format_value(result)}")
    steps, values = (
        to_real_tensor("result", array).cpu().double().numpy()
        for array in (result.history.step, getattr(result.history, field))
    )
    runs = values if values.ndim == 3 else values[None]
    objective_names, ax = _make_objective_names(names, runs.shape[2]), _get_or_create_axes(ax)
    lines = [
        ax.plot(steps, runs[:, :, m].T, color=f"C{m}", alpha=1 if len(runs) == 1 else 0.5)[0]
        for m in range(len(objective_names))
    ]
    if values.size and 0 < 100 * values.min() < values.max():
        ax.set_yscale("log")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="step", ylabel=y_label)
    ax.legend(lines, objective_names, frameon=False)
    return ax


def _plot_parallel_coordinates(
    ax: Any,
    points: Floats,
    reference_points: Floats,
    objective_names: list[str],
    use_single_color: bool,
) -> LineCollection:
    """The first front on the axes is colored by its first objective, unless it has a label."""
    parallel_axes = next((item for item in ax.collections if isinstance(item, _ParallelAxes)), None)
    front_count = sum(item.get_gid() == "front" for item in ax.collections)
    if parallel_axes is None:
        parallel_axes = _draw_parallel_axes(
            ax, np.vstack([points, reference_points]), objective_names
        )
    elif len(parallel_axes.low) != len(objective_names):
        raise ValueError(
            f"ax shows {len(parallel_axes.low)} objectives, but result has {len(objective_names)}"
        )
    style: Any = (
        {"colors": f"C{front_count}"}
        if use_single_color or front_count
        else {"array": points[:, 0]}
    )
    artist = LineCollection(
        parallel_axes.compute_polylines(points), linewidths=0.8, alpha=0.6, gid="front", **style
    )
    ax.add_collection(
        LineCollection(
            parallel_axes.compute_polylines(reference_points),
            linewidths=0.8,
            colors="0.85",
            zorder=1,
        )
    )
    ax.add_collection(artist)
    ax.set_ylim(min(ax.dataLim.y0, 0) - 0.08, max(ax.dataLim.y1, 1) + 0.08)
    return artist


def _draw_parallel_axes(ax: Any, values: Floats, objective_names: list[str]) -> _ParallelAxes:
    """Draws one axis for each objective, labeled with its minimum and maximum."""
    parallel_axes = _ParallelAxes(values if len(values) else np.eye(len(objective_names)))
    ax.add_collection(parallel_axes)
    for index, (low, high) in enumerate(zip(parallel_axes.low, parallel_axes.high, strict=True)):
        displayed_low = 0 if abs(low) < 1e-4 * (high - low) else low
        ax.text(index, -0.02, f"{displayed_low:.3g}", ha="center", va="top", size="small")
        ax.text(index, 1.02, f"{high:.3g}", ha="center", va="bottom", size="small")
    ax.set(xlim=(-0.3, len(objective_names) - 0.7), yticks=[])
    ax.set_xticks(range(len(objective_names)), objective_names)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return parallel_axes


def _get_or_create_axes(ax: Any, projection: str | None = None) -> Any:
    if ax is None:
        ax = plt.figure(figsize=(6, 4.2), layout="constrained").add_subplot(projection=projection)
        if projection is None:
            ax.spines[["top", "right"]].set_visible(False)
    elif not isinstance(ax, Axes):
        raise TypeError(f"ax must be matplotlib axes, got {format_value(ax)}")
    elif (ax.name == "3d") != (projection == "3d"):
        raise ValueError(f"ax must have projection={projection!r}, got {ax.name!r}")
    return ax


def _make_objective_names(names: _Names, objective_count: int) -> list[str]:
    if names is None:
        return [f"f{m}" for m in range(objective_count)]
    if isinstance(names, str) or not isinstance(names, Sized) or len(names) != objective_count:
        raise ValueError(f"names must list {objective_count} objectives, got {format_value(names)}")
    return [_escape_mathtext(name) for name in names]


def _escape_mathtext(text: object) -> str:
    """Escapes dollar signs, which matplotlib would parse as mathtext delimiters."""
    return str(text).replace("$", r"\$")
