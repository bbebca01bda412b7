"""`status` is the reason why a run ended, and `backend` is how it evaluated the objective."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from helpers import f64
from known_fronts import BOUNDS, RecordingObjective, evaluate_quadratics
from scipy.optimize import rosen

import szmod
from szmod import Backend, Status

X0 = np.linspace(-1, 2, 6)
run_with_lr = partial(szmod.minimize, x0=X0, lr=0.1, seed=0)
run_without_lr = partial(szmod.minimize, x0=X0, seed=0)
run_pareto_front = partial(szmod.pareto_front, bounds=BOUNDS, max_evals=200, seed=0)
SEARCHES = {
    "lr": partial(run_with_lr, steps=3),
    "no lr": partial(run_without_lr, steps=3),
    "front": run_pareto_front,
}


def run_ask_tell(fn, constraints=None, **options):
    search = szmod.AskTell(seed=0, **options)
    while not search.done:
        assert (search.result().status, search.result().success) == (Status.RUNNING, False)
        for point_id, x in zip(*search.ask(), strict=True):
            search.tell(point_id, fn(x), constraints and constraints(x))
    return search.result()


def stop_run(result):
    return True


def evaluate_unbounded(x):
    return [x.sum(), x[0]]


def evaluate_with_nan_region(x):
    return np.nan if x[5] < 1.9 else evaluate_quadratics(x)


def violate_constraint(x):
    return 3 - x[0]


def assert_fields_round_trip(result, path, status, backend):
    """By identity, as a plain string equals the member of a StrEnum."""
    result.save(path)
    for actual in (result, type(result).load(path)):
        assert actual.status is status
        assert actual.backend is backend


QUADRATICS, FIXED_BOUNDS = evaluate_quadratics, (X0, X0)
# The search, its objective and options, and the expected status and success.
TERMINATIONS = {
    "lr, steps": (run_with_lr, QUADRATICS, {"steps": 2}, Status.MAX_STEPS, True),
    "lr, no step": (run_with_lr, QUADRATICS, {"steps": 0}, Status.MAX_STEPS, True),
    "lr, max_evals": (run_with_lr, QUADRATICS, {"max_evals": 30}, Status.MAX_EVALS, True),
    "lr, max_evals before steps":
        (run_with_lr, QUADRATICS, {"max_evals": 30, "steps": 99}, Status.MAX_EVALS, False),
    "lr, steps before max_evals":
        (run_with_lr, QUADRATICS, {"max_evals": 99, "steps": 2}, Status.MAX_STEPS, True),
    "lr, callback": (run_with_lr, QUADRATICS, {"callback": stop_run}, Status.CALLBACK, True),
    "no lr, stationary": (run_without_lr, QUADRATICS, {}, Status.CONVERGED, True),
    "no lr, fixed": (run_without_lr, QUADRATICS, {"bounds": FIXED_BOUNDS}, Status.CONVERGED, True),
    "no lr, steps": (run_without_lr, rosen, {"steps": 2}, Status.MAX_STEPS, False),
    "no lr, max_evals": (run_without_lr, rosen, {"max_evals": 30}, Status.MAX_EVALS, False),
    "no lr, callback": (run_without_lr, rosen, {"callback": stop_run}, Status.CALLBACK, True),
    "no lr, unbounded": (run_without_lr, evaluate_unbounded, {}, Status.UNBOUNDED, False),
    "no lr, nan": (run_without_lr, evaluate_with_nan_region, {}, Status.NON_FINITE, False),
    "front, max_evals": (run_pareto_front, QUADRATICS, {}, Status.MAX_EVALS, True),
    "front, fixed":
        (run_pareto_front, QUADRATICS, {"bounds": FIXED_BOUNDS}, Status.CONVERGED, True),
    "front, callback":
        (run_pareto_front, QUADRATICS, {"callback": stop_run}, Status.CALLBACK, True),
    "front, infeasible": (
        run_pareto_front, QUADRATICS, {"constraints": violate_constraint}, Status.INFEASIBLE, False
    ),
    "ask/tell, stationary": (run_ask_tell, QUADRATICS, {"x0": X0}, Status.CONVERGED, True),
    "ask/tell, max_evals":
        (run_ask_tell, rosen, {"x0": X0, "max_evals": 30}, Status.MAX_EVALS, False),
    "ask/tell, unbounded": (run_ask_tell, evaluate_unbounded, {"x0": X0}, Status.UNBOUNDED, False),
    "ask/tell, nan": (run_ask_tell, evaluate_with_nan_region, {"x0": X0}, Status.NON_FINITE, False),
    "ask/tell, front":
        (run_ask_tell, QUADRATICS, {"bounds": BOUNDS, "max_evals": 50}, Status.MAX_EVALS, True),
    "ask/tell, infeasible": (
        partial(run_ask_tell, constraints=violate_constraint), QUADRATICS,
        {"bounds": BOUNDS, "max_evals": 50}, Status.INFEASIBLE, False,
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", TERMINATIONS)
def test_status_is_termination_reason(case, tmp_path):
    search, fn, options, status, success = TERMINATIONS[case]
    result = search(fn, **options)
    backend = Backend.EXTERNAL if case.startswith("ask/tell") else Backend.SEQUENTIAL
    assert_fields_round_trip(result, tmp_path / "result", status, backend)
    assert result.success is success


@pytest.mark.parametrize("case", TERMINATIONS)
def test_status_is_unchanged_when_finished_checkpoint_is_reopened(case, tmp_path):
    search, fn, options, status, _ = TERMINATIONS[case]
    for _ in range(2):
        assert search(fn, checkpoint=tmp_path / "run", **options).status is status


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"steps": 2}, Status.MAX_STEPS),
        ({"max_evals": 30}, Status.MAX_EVALS),
        ({"callback": stop_run}, Status.CALLBACK),
    ],
)
def test_fused_status_is_termination_reason(options, status, tmp_path):
    result = run_with_lr(szmod.problems.Quadratic.random(6), **options)
    assert_fields_round_trip(result, tmp_path / "result", status, Backend.FUSED)


def test_status_of_several_runs_is_converged_only_if_all_are():
    def fn(x):
        return [min((x[0] - 1) ** 2, 20 + x[0])]

    assert run_without_lr(fn, x0=[[2.0], [0.0]], runs=2).status is Status.CONVERGED
    assert run_without_lr(fn, x0=[[2.0], [-9.0]], runs=2).status is Status.UNBOUNDED


@pytest.fixture
def executor():
    with ThreadPoolExecutor(1) as thread_pool:
        yield thread_pool


@pytest.fixture(params=[Backend.SEQUENTIAL, Backend.BATCHED, Backend.EXECUTOR], ids=str)
def backend(request):
    return request.param


@pytest.fixture
def backend_options(backend, executor):
    options = {Backend.BATCHED: {"vectorized": True}, Backend.EXECUTOR: {"executor": executor}}
    return options.get(backend, {})


@pytest.mark.parametrize("search", SEARCHES)
def test_callback_gets_running_status_and_backend(search, backend, backend_options, tmp_path):
    intermediates = []
    result = SEARCHES[search](QUADRATICS, callback=intermediates.append, **backend_options)
    assert result.backend is backend
    assert {(r.status, r.backend) for r in intermediates} == {(Status.RUNNING, backend)}
    assert_fields_round_trip(intermediates[-1], tmp_path / "result", Status.RUNNING, backend)


@pytest.mark.parametrize("call_index", [0, 2])
@pytest.mark.parametrize("search", SEARCHES)
def test_exception_result_has_error_status(search, call_index, backend, backend_options, tmp_path):
    with pytest.raises(OSError) as raised:
        SEARCHES[search](RecordingObjective(QUADRATICS, call_index, OSError), **backend_options)
    assert_fields_round_trip(raised.value.result, tmp_path / "result", Status.ERROR, backend)
    assert not raised.value.result.success


def test_diverging_fused_loop_has_error_status(tmp_path):
    with pytest.raises(szmod.NonFiniteError) as raised:
        run_with_lr(szmod.problems.Quadratic.random(6), lr=50)
    assert_fields_round_trip(raised.value.result, tmp_path / "result", Status.ERROR, Backend.FUSED)


@pytest.mark.parametrize("options", [{"x0": X0}, {"bounds": BOUNDS, "max_evals": 200}])
def test_unfinished_ask_tell_has_running_status(options, tmp_path):
    search = szmod.AskTell(seed=0, **options)
    for _ in range(2):
        assert_fields_round_trip(
            search.result(), tmp_path / "result", Status.RUNNING, Backend.EXTERNAL
        )
        ids, points = search.ask()
        search.tell(ids, QUADRATICS(points))


@pytest.mark.parametrize(
    ("search", "options", "expected"),
    [
        ("lr", {"x0": f64(1, 2, 3)}, Backend.FUSED),
        ("lr", {"x0": f64(1, 2, 3), "weighting": szmod.MoCo()}, Backend.COMPILED),
        ("no lr", {"x0": f64(1, 2, 3)}, Backend.COMPILED),
        ("front", {"bounds": (f64(-1, -1, -1), 2)}, Backend.COMPILED),
    ],
)
def test_backend_of_compiled_objective(search, options, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("SZMOD_CACHE_DIR", str(tmp_path.parent / "compiled"))
    fn = szmod.compile(lambda x: torch.stack([x.square().sum(), (x - 1).square().sum()]))
    intermediates = []
    result = SEARCHES[search](fn, callback=intermediates.append, **options)
    assert {(r.status, r.backend) for r in intermediates} == {(Status.RUNNING, expected)}
    assert_fields_round_trip(result, tmp_path / "result", result.status, expected)


def test_executor_takes_precedence_over_fused_loop(executor):
    result = SEARCHES["lr"](szmod.problems.Quadratic.random(6), executor=executor)
    assert result.backend is Backend.EXECUTOR
