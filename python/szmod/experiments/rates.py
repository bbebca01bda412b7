"""The theorems' rates, as slopes fitted to log error against log T, log n and log v."""

from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

import szmod
from szmod.experiments import figures
from szmod.experiments.convex import ProblemInstance, make_quadratic_instance
from szmod.experiments.records import ResultStore, Row, get_column, group_rows
from szmod.experiments.settings import RatesSettings

TRAJECTORY_POINT_COUNT = 32


class ClaimedRate(NamedTuple):
    slope: Fraction
    x_label: str
    y_label: str


CLAIMED_RATES = {
    ("conflict avoidance", "mean E_ca"): ClaimedRate(
        Fraction(-1, 4), "steps $T$", r"mean $E_\mathrm{ca}$"
    ),
    ("conflict avoidance", "mean R_opt"): ClaimedRate(
        Fraction(-1, 8), "steps $T$", r"mean $R_\mathrm{opt}$"
    ),
    ("non-convex", "R_pop"): ClaimedRate(Fraction(-1, 6), "samples $n$", r"$R_\mathrm{pop}$"),
    ("strongly convex", "R_pop"): ClaimedRate(Fraction(-1, 2), "samples $n$", r"$R_\mathrm{pop}$"),
    ("strongly convex", "R_gen"): ClaimedRate(
        Fraction(-1, 2), "samples $n$", r"$|R_\mathrm{gen}|$"
    ),
    ("smoothing", "distance"): ClaimedRate(
        Fraction(1), "smoothing $v$", "distance from first-order MoDo"
    ),
}


class RateMeasurements:
    """Each public method returns the errors of one run at one size."""

    def __init__(self, settings: RatesSettings) -> None:
        self._settings = settings
        self._get_first_order_point = cache(
            lambda seed: self._compute_final_point(seed, directions=szmod.Autograd())
        )

    def measure_conflict_avoidance(self, steps: int, seed: int) -> Row:
        instance = make_quadratic_instance(self._settings.variables, self._settings.samples, seed)
        schedule = szmod.schedules.conflict_avoidance(steps)
        # Equal seeds give the same trajectory. Its errors change fastest at the start, so the steps
        # are log-spaced.
        report_steps = np.unique(
            [0, *np.geomspace(1, steps, TRAJECTORY_POINT_COUNT).round().astype(int)]
        )
        errors = [
            instance.compute_errors(
                self._minimize_instance(instance, seed, **{**schedule, "steps": step_count})
            )
            for step_count in report_steps
        ]
        return {
            name: float(torch.trapezoid(get_column(errors, key), torch.from_numpy(report_steps)))
            / steps
            for name, key in (("mean E_ca", "e_ca"), ("mean R_opt", "r_opt"))
        }

    def measure_non_convex(self, sample_count: int, seed: int) -> Row:
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(1 + sample_count, 2, generator=generator, dtype=torch.float64)
        # Only the toy problem's lower half is smooth, as the theorem requires.
        x0 = noise[0] + noise.new_tensor([0, -4])
        instance = ProblemInstance(szmod.problems.Toy(), x0, noise[1:], torch.zeros_like(noise[:1]))
        result = self._minimize_instance(instance, seed, **szmod.schedules.non_convex(sample_count))
        return {"R_pop": instance.compute_errors(result)["r_pop"]}

    def measure_strongly_convex(self, sample_count: int, seed: int) -> Row:
        instance = make_quadratic_instance(self._settings.variables, sample_count, seed)
        schedule = szmod.schedules.strongly_convex(sample_count, self._settings.variables)
        errors = instance.compute_errors(self._minimize_instance(instance, seed, **schedule))
        return {"R_pop": errors["r_pop"], "R_gen": abs(errors["r_gen"])}

    def measure_smoothing(self, step_size: float, seed: int) -> Row:
        final_point = self._compute_final_point(seed, smoothing=step_size)
        return {"distance": float((final_point - self._get_first_order_point(seed)).norm())}

    def _compute_final_point(self, seed: int, **options: Any) -> Any:
        instance = make_quadratic_instance(self._settings.variables, self._settings.samples, seed)
        return self._minimize_instance(
            instance, seed, steps=500, lr=0.05, weighting=szmod.MoDo(1e-3), **options
        ).x

    def _minimize_instance(
        self, instance: ProblemInstance, seed: int, **options: Any
    ) -> szmod.Result:
        options |= {"data": instance.data, "batch_size": self._settings.batch_size}
        return szmod.minimize(instance.problem, instance.x0, seed=seed, progress=False, **options)


def run_experiment(store: ResultStore, settings: RatesSettings) -> None:
    measurements = RateMeasurements(settings)
    theorems: dict[str, tuple[Callable[[Any, int], Row], tuple[float, ...]]] = {
        "conflict avoidance": (measurements.measure_conflict_avoidance, settings.all_steps),
        "non-convex": (measurements.measure_non_convex, settings.non_convex_samples),
        "strongly convex": (measurements.measure_strongly_convex, settings.convex_samples),
        "smoothing": (measurements.measure_smoothing, settings.all_smoothings),
    }
    jobs = []
    for theorem, (_, sizes) in theorems.items():
        if len(set(sizes)) < 2:
            raise ValueError(f"the slope for {theorem} needs at least two sizes, got {sizes}")
        seeds = range(settings.seed, settings.seed + settings.runs)
        jobs += [
            {"theorem": theorem, "size": size, "seed": seed} for size in sizes for seed in seeds
        ]

    def run_job(theorem: str, size: float, seed: int) -> list[Row]:
        errors = theorems[theorem][0](size, seed)
        return [{"error": error, "value": value} for error, value in errors.items()]

    rows = store.run_jobs(run_job, jobs)
    store.write_csv("runs", rows)
    store.write_table("slopes", _fit_and_draw_rates(store, rows))


def _fit_and_draw_rates(store: ResultStore, rows: list[Row]) -> list[Row]:
    slopes, series = [], group_rows(rows, "theorem", "error")
    with figures.create_figure(store.directory, "rates", 8, 5.2) as figure:
        for axes, ((theorem, error), claim) in zip(
            figure.subplots(2, 3).flat, CLAIMED_RATES.items(), strict=True
        ):
            points = group_rows(series[theorem, error], "size")
            x = np.array([size for (size,) in points], dtype=float)
            y = np.array([float(get_column(runs, "value").mean()) for runs in points.values()])
            slope, intercept = np.polyfit(np.log(x), np.log(y), 1)
            fitted = np.exp(intercept) * x**slope
            axes.loglog(x, y, "o", color=figures.BLUE, label="mean of the runs")
            axes.loglog(x, fitted, color=figures.BLUE, lw=1, label="fit")
            axes.loglog(
                x,
                fitted[0] * (x / x[0]) ** float(claim.slope),
                "--",
                color=figures.ORANGE,
                label="the theorem's rate",
            )
            title = f"{theorem}\nslope {slope:.2f}, theorem {claim.slope}".replace(" -", " −")
            axes.set(title=title, xlabel=claim.x_label, ylabel=claim.y_label)
            axes.set_xticks([], minor=True)
            axes.set_xticks(x, [f"{size:g}" for size in x] if x.max() / x.min() < 100 else None)
            if y.max() / y.min() < 100:
                axes.yaxis.set(
                    major_locator=LogLocator(subs=(1, 2, 3, 5)),
                    major_formatter=StrMethodFormatter("{x:g}"),
                    minor_formatter=NullFormatter(),
                )
            slopes.append(
                {
                    "theorem": theorem,
                    "error": error,
                    "claimed": float(claim.slope),
                    "fitted": float(slope),
                    "R²": float(np.corrcoef(np.log(x), np.log(y))[0, 1] ** 2),
                }
            )
        figures.add_shared_legend(figure)
    return slopes
