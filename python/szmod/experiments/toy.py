"""Figures 1, 4, 5 and 6: trajectories on the toy problem, and their distances to its front."""

from functools import cache

import torch
from torch import Tensor

import szmod
from szmod.experiments.records import ResultStore, Row, group_rows
from szmod.experiments.settings import ToySettings
from szmod.experiments.toy_figures import (
    Landscape,
    draw_landscapes,
    draw_objectives,
    draw_trajectories,
)

INITIAL_POINTS = ((-8.5, 7.5), (-10.0, -3.0), (9.0, 9.0))
STATIC, FIRST_ORDER, SZMOD = "static weights", "first-order MoDo", "SZMOD"
TRAJECTORY_POINT_COUNT = 500
# A run has reached the front if it ends within this distance of it in objective space.
FRONT_TOLERANCE = 0.25


def run_experiment(store: ResultStore, settings: ToySettings) -> None:
    problem = szmod.problems.Toy(settings.variant)
    generator = torch.Generator().manual_seed(settings.seed)
    data = torch.randn(settings.samples, 2, generator=generator, dtype=torch.float64)
    landscape = Landscape(problem, data)

    report_interval = -(-settings.steps // TRAJECTORY_POINT_COUNT)
    report_steps = {0, settings.steps, *range(report_interval, settings.steps, report_interval)}
    method_cases = [(STATIC, 0.0), (FIRST_ORDER, settings.gamma), (SZMOD, settings.gamma)]
    gamma_cases = [(SZMOD, gamma) for gamma in settings.all_gammas]
    first_order_cases = [(FIRST_ORDER, gamma) for gamma in settings.first_order_gammas]
    cases = dict.fromkeys(method_cases + gamma_cases + first_order_cases)
    gammas = [gamma for method, gamma in cases if method == FIRST_ORDER]
    get_first_order_trajectories = cache(
        lambda: _compute_first_order_trajectories(landscape, settings, gammas, report_steps)
    )

    def run_job(method: str, gamma: float, start: int) -> list[Row]:
        if method == FIRST_ORDER:
            trajectory = {
                step: x[gammas.index(gamma), start]
                for step, x in get_first_order_trajectories().items()
            }
        else:
            weighting = szmod.Static([1, 1]) if method == STATIC else szmod.MoDo(gamma)
            trajectory = _compute_trajectory(
                landscape, settings, weighting, INITIAL_POINTS[start], report_steps
            )
        names = ("x1", "x2", "empirical_f1", "empirical_f2", "population_f1", "population_f2")
        return [
            {"step": step}
            | dict(zip(names, torch.cat([x, problem(x, data), problem(x)]).tolist(), strict=True))
            for step, x in trajectory.items()
        ]

    jobs = [
        {"method": method, "gamma": gamma, "start": start}
        for method, gamma in cases
        for start in range(len(INITIAL_POINTS))
    ]
    rows = store.run_jobs(run_job, jobs)
    store.write_csv("paths", rows)
    store.write_csv("fronts", landscape.make_front_rows())
    runs = group_rows(rows, "method", "gamma")
    store.write_table(
        "ends",
        [_summarize_final_points(landscape, trajectory_rows) for trajectory_rows in runs.values()],
    )

    by_method = {method: runs[method, gamma] for method, gamma in method_cases}
    by_gamma = {
        rf"SZMOD, $\gamma$ = {gamma:g}": runs[method, gamma] for method, gamma in gamma_cases
    }
    draw_landscapes(store.directory, "figure1_landscapes", landscape)
    draw_trajectories(store.directory, "figure1", landscape, by_method)
    draw_objectives(store.directory, "figure4", landscape, by_method)
    draw_trajectories(store.directory, "figure5", landscape, by_gamma)
    draw_objectives(store.directory, "figure6", landscape, by_gamma)


def _compute_trajectory(
    landscape: Landscape,
    settings: ToySettings,
    weighting: szmod.Static | szmod.MoDo,
    x0: tuple[float, float],
    report_steps: set[int],
) -> dict[int, Tensor]:
    trajectory = {0: landscape.data.new_tensor(x0)}

    def record_point(result: szmod.Result) -> None:
        if result.nit in report_steps:
            trajectory[result.nit] = result.x.clone()

    szmod.minimize(
        landscape.problem, trajectory[0], data=landscape.data, batch_size=settings.batch_size,
        steps=settings.steps, lr=szmod.schedules.Power(settings.alpha, settings.alpha_decay),
        update=settings.update, weighting=weighting, smoothing=settings.smoothing,
        seed=settings.seed, callback=record_point, progress=False,
    )  # fmt: skip
    return trajectory


def _compute_first_order_trajectories(
    landscape: Landscape, settings: ToySettings, gammas: list[float], report_steps: set[int]
) -> dict[int, Tensor]:
    """Runs the baseline in plain torch. Returns x, as gammas x starts x 2, for each report step.

    All runs share one autograd call, whose cost hardly depends on the number of points.
    """
    problem, data = landscape.problem, landscape.data
    x = data.new_tensor(INITIAL_POINTS).repeat(len(gammas), 1, 1)
    weights, weight_rates = torch.full_like(x, 0.5), data.new_tensor(gammas)[:, None, None]
    optimizer = (torch.optim.Adam if settings.update == "adam" else torch.optim.SGD)([x])
    lr = szmod.schedules.Power(settings.alpha, settings.alpha_decay)
    generator, trajectory = torch.Generator().manual_seed(settings.seed), {0: x.clone()}
    for step in range(settings.steps):
        batch_indices = torch.randint(len(data), (3, settings.batch_size), generator=generator)
        batches = data[batch_indices] if settings.batch_size < len(data) else data.expand(3, -1, -1)
        # With a copy of x for each batch and objective, one backward pass gives all Jacobians.
        copies = x[:, :, None].repeat(3, 1, 1, 2, 1).requires_grad_()
        values = torch.stack(list(map(problem, copies, batches)))
        first, second, third = torch.autograd.grad(values.diagonal(0, 3, 4).sum(), copies)[0]
        weight_gradient = (first @ second.mT @ weights[..., None])[..., 0]
        weights = szmod.project_simplex(weights - weight_rates * weight_gradient)
        x.grad = (weights[..., None] * third).sum(2)
        optimizer.param_groups[0]["lr"] = lr(step)
        optimizer.step()
        if step + 1 in report_steps:
            trajectory[step + 1] = x.clone()
    return trajectory


def _summarize_final_points(landscape: Landscape, trajectory_rows: list[Row]) -> Row:
    final_rows = [trajectory[-1] for trajectory in group_rows(trajectory_rows, "start").values()]
    distances = [
        landscape.compute_distance_to_front(final_row["empirical_f1"], final_row["empirical_f2"])
        for final_row in final_rows
    ]
    return (
        {"method": final_rows[0]["method"], "gamma": final_rows[0]["gamma"]}
        | {"reach the front": sum(distance < FRONT_TOLERANCE for distance in distances)}
        | {
            f"distance from {x0}": distance
            for x0, distance in zip(INITIAL_POINTS, distances, strict=True)
        }
    )
