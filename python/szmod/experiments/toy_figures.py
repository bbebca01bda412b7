"""The toy problem's Pareto fronts, and figures of the trajectories."""

from pathlib import Path

import torch
from matplotlib.axes import Axes
from torch import Tensor

import szmod
from szmod.experiments import figures
from szmod.experiments.records import Row, get_column, group_rows

FRONT_COLORS = {"empirical": figures.GREEN, "population": figures.PINK}
# The Pareto set shifts strongly with the data's mean, so the grid is wide.
GRID_HALF_WIDTH, GRID_POINT_COUNT = 60.0, 600

Panels = dict[str, list[Row]]


class Landscape:
    def __init__(self, problem: szmod.problems.Toy, data: Tensor) -> None:
        self.problem, self.data = problem, data
        self.fronts = {
            "empirical": self._compute_front(data),
            "population": self._compute_front(None),
        }

    def _compute_front(self, data: Tensor | None) -> Tensor:
        """Returns nondominated rows (x1, x2, f1, f2), from a coarse grid and then a refined one."""
        low = torch.full((2,), -GRID_HALF_WIDTH, dtype=torch.float64)
        high = -low
        for _ in range(2):
            x = make_grid(low, high, GRID_POINT_COUNT).flatten(0, 1)
            points = torch.cat([x, self.problem(x, data)], 1)
            points = points[points[:, 2].argsort()]
            front = points[points[:, 3] <= points[:, 3].cummin(0).values]
            low, high = front[:, :2].amin(0) - 0.2, front[:, :2].amax(0) + 0.2
        # The front is convex, so minimizing weighted sums selects a smooth curve of grid points.
        weights = torch.linspace(0, 1, 500, dtype=torch.float64)[:, None]
        return front[torch.lerp(front[:, 2], front[:, 3], weights).argmin(1)]

    def compute_distance_to_front(self, f1: float, f2: float) -> float:
        front = self.fronts["empirical"][:, 2:]
        return float((front - front.new_tensor([f1, f2])).norm(dim=1).min())

    def make_front_rows(self) -> list[Row]:
        return [
            {"front": name} | dict(zip(("x1", "x2", "f1", "f2"), point, strict=True))
            for name, front in self.fronts.items()
            for point in front.tolist()
        ]


def make_grid(low: Tensor, high: Tensor, point_count: int) -> Tensor:
    axes = (
        torch.linspace(*limits, point_count, dtype=torch.float64)
        for limits in zip(low, high, strict=True)
    )
    return torch.stack(torch.meshgrid(*axes, indexing="xy"), -1)


def draw_landscapes(directory: Path, name: str, landscape: Landscape) -> None:
    x = make_grid(torch.full((2,), -12), torch.full((2,), 12), 400).numpy()
    values = landscape.problem(x, landscape.data)
    with figures.create_figure(directory, name, 7, 3.1) as figure:
        for objective_index, axes in enumerate(figure.subplots(1, 2, sharey=True)):
            mesh = axes.pcolormesh(
                x[..., 0],
                x[..., 1],
                values[..., objective_index],
                vmin=values.min(),
                vmax=values.max(),
                rasterized=True,
            )
            axes.contour(
                x[..., 0],
                x[..., 1],
                values[..., objective_index],
                12,
                colors="white",
                linewidths=0.4,
                linestyles="solid",
            )
            axes.set(title=f"empirical $f_{objective_index + 1}$", xlabel="$x_1$")
        figure.axes[0].set_ylabel("$x_2$")
        figure.colorbar(mesh, ax=figure.axes)


def draw_trajectories(directory: Path, name: str, landscape: Landscape, panels: Panels) -> None:
    trajectory_points = [
        torch.stack([get_column(rows, "x1"), get_column(rows, "x2")], 1) for rows in panels.values()
    ]
    plotted_points = torch.cat(
        trajectory_points + [front[:, :2] for front in landscape.fronts.values()]
    )
    x = make_grid(plotted_points.amin(0) - 1.5, plotted_points.amax(0) + 1.5, 300).numpy()
    mean = landscape.problem(x, landscape.data).mean(-1)
    with figures.create_figure(directory, name, 0.4 + 2.7 * len(panels), 3.3) as figure:
        axes_row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, rows) in zip(axes_row, panels.items(), strict=True):
            axes.contour(
                x[..., 0], x[..., 1], mean, 16, colors="0.8", linewidths=0.6, linestyles="solid"
            )
            for front_name in landscape.fronts:
                _draw_front(axes, front_name, landscape.fronts[front_name][:, :2], "Pareto set")
            _draw_runs(axes, rows, "x1", "x2")
            axes.set(title=title, xlabel="$x_1$")
        axes_row[0].set_ylabel("$x_2$")
        figures.add_shared_legend(figure)


def draw_objectives(directory: Path, name: str, landscape: Landscape, panels: Panels) -> None:
    with figures.create_figure(directory, name, 0.4 + 2.7 * len(panels), 5.6) as figure:
        axes_grid = figure.subplots(2, len(panels), sharex="row", sharey="row", squeeze=False)
        for axes_row, (front_name, front) in zip(axes_grid, landscape.fronts.items(), strict=True):
            for axes, (title, rows) in zip(axes_row, panels.items(), strict=True):
                _draw_front(axes, front_name, front[:, 2:], "front")
                _draw_runs(axes, rows, f"{front_name}_f1", f"{front_name}_f2")
                axes.set(
                    title=title if front_name == "empirical" else "", xlabel=f"{front_name} $f_1$"
                )
            axes_row[0].set_ylabel(f"{front_name} $f_2$")
        figures.add_shared_legend(figure)


def _draw_front(axes: Axes, front_name: str, points: Tensor, label_suffix: str) -> None:
    # A wide line stays visible where a short front is covered by the end markers.
    width, alpha = (12, 0.45) if front_name == "empirical" else (3.5, 1)
    color, label = FRONT_COLORS[front_name], f"{front_name} {label_suffix}"
    axes.plot(*points.T, color=color, lw=width, alpha=alpha, solid_capstyle="round", label=label)


def _draw_runs(axes: Axes, rows: list[Row], x_key: str, y_key: str) -> None:
    for trajectory in group_rows(rows, "start").values():
        x, y = get_column(trajectory, x_key), get_column(trajectory, y_key)
        axes.plot(x, y, color=figures.BLUE, lw=1.3, label="path")
        axes.plot(x[0], y[0], "o", color="black", ms=5, label="start")
        axes.plot(
            x[-1],
            y[-1],
            "*",
            color=figures.ORANGE,
            mec="white",
            mew=0.5,
            ms=10,
            zorder=3,
            label="end",
        )
