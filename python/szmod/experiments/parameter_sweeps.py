"""Figures 2 and 3: the three errors against T, α and γ, with the other two at their defaults."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from szmod.experiments import figures
from szmod.experiments.records import ResultStore, Row, get_column, group_rows
from szmod.experiments.settings import ParameterSweepSettings

PARAMETER_LABELS = {
    "steps": "steps $T$",
    "alpha": r"learning rate $\alpha$",
    "gamma": r"weight rate $\gamma$",
}
ERROR_NAMES = ("r_opt", "r_pop", "r_gen", "e_ca")
ERROR_LABELS = {
    "r_opt": r"$R_\mathrm{opt}$",
    "r_gen": r"$R_\mathrm{gen}$",
    "e_ca": r"$E_\mathrm{ca}$",
}
LINE_STYLES = {"SZMOD": (figures.BLUE, "o-"), "first-order MoDo": (figures.ORANGE, "x--")}

# (method, seed, alpha, gamma, report_steps) -> a row for each step, until the run diverges
TrialFunction = Callable[[str, int, float, float, Sequence[int]], Iterator[Row]]


def run_parameter_sweep(
    store: ResultStore,
    name: str,
    settings: ParameterSweepSettings,
    run_trial: TrialFunction,
    methods: Sequence[str],
    metric_names: Sequence[str],
    input_hash: str = "",
) -> None:
    def run_job(method: str, swept: str, seed: int, alpha: float, gamma: float) -> list[Row]:
        report_steps = sorted(set(settings.all_steps)) if swept == "steps" else [settings.steps]
        rows = run_trial(method, seed, alpha, gamma, report_steps)
        diverged_row = dict.fromkeys(metric_names, math.nan)
        return [{"steps": steps} | next(rows, diverged_row) for steps in report_steps]

    configurations = [("steps", settings.alpha, settings.gamma)]
    configurations += [
        ("alpha", alpha, settings.gamma) for alpha in sorted(set(settings.all_alphas))
    ]
    configurations += [
        ("gamma", settings.alpha, gamma) for gamma in sorted(set(settings.all_gammas))
    ]
    jobs = [
        {"method": method, "swept": swept, "seed": seed, "alpha": alpha, "gamma": gamma}
        for method in methods
        for swept, alpha, gamma in configurations
        for seed in range(settings.seed, settings.seed + settings.runs)
    ]
    rows = store.run_jobs(run_job, jobs, input_hash)
    store.write_csv("runs", rows)
    keys = ("method", "swept", *PARAMETER_LABELS)
    means = [
        dict(zip(keys, point, strict=True))
        | {key: float(get_column(runs, key).mean()) for key in metric_names}
        for point, runs in group_rows(rows, *keys).items()
    ]
    store.write_table("means", means)
    _draw_parameter_sweep(store, name, rows)


def _draw_parameter_sweep(store: ResultStore, name: str, rows: list[Row]) -> None:
    with figures.create_figure(store.directory, name, 8, 6) as figure:
        panels = figure.subplots(3, 3, sharex="col", sharey="row")
        for (method, swept), series_rows in group_rows(rows, "method", "swept").items():
            points, (color, line_format) = group_rows(series_rows, swept), LINE_STYLES[method]
            x = [value for (value,) in points]
            for axes, error in zip(
                panels[:, list(PARAMETER_LABELS).index(swept)], ERROR_LABELS, strict=True
            ):
                values = np.array([[run[error] for run in runs] for runs in points.values()])
                mean, deviation = values.mean(1), values.std(1)
                axes.plot(x, mean, line_format, color=color, label=method)
                axes.set_xlim(x[0] / 1.3, x[-1] * 1.3)  # includes values at which all runs diverged
                if method == "SZMOD":
                    # mean - deviation may be negative, which a logarithmic axis cannot show.
                    lower_edge = np.maximum(mean - deviation, values.min(1))
                    axes.fill_between(
                        x,
                        lower_edge,
                        mean + deviation,
                        color=color,
                        alpha=0.2,
                        lw=0,
                        label="deviation of the runs",
                    )
        for axes, label in zip(panels[-1], PARAMETER_LABELS.values(), strict=True):
            axes.set(xlabel=label, xscale="log")
        for axes, label in zip(panels[:, 0], ERROR_LABELS.values(), strict=True):
            axes.set_ylabel(label)
        panels[0, 0].set_yscale("log")
        panels[2, 0].set_yscale("symlog", linthresh=1e-4)  # E_ca can be exactly zero
        panels[2, 0].set_ylim(bottom=-3e-5)
        figures.add_shared_legend(figure)
