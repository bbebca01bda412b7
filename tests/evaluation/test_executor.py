"""Thread pools, process pools and a Dask cluster give the same results as serial evaluation."""

import multiprocessing
import threading
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from known_fronts import (
    BOUNDS,
    CrashingObjective,
    RecordingObjective,
    are_results_equal,
    evaluate_noisy_quadratics,
    evaluate_quadratics,
)

import szmod

run_pareto_front = partial(szmod.pareto_front, bounds=BOUNDS, max_evals=300, seed=2)
X0 = np.linspace(-1, 2, 6)
CALLS = {
    "front": run_pareto_front,
    "quasi-Newton": partial(szmod.minimize, x0=X0, seed=2),
    "lr": partial(szmod.minimize, x0=X0, lr=0.5, steps=4, seed=2),
    "random": partial(szmod.minimize, x0=X0, lr=0.5, steps=4, seed=2, directions=szmod.Random(4)),
}


def make_process_pool(worker_count):
    return ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork"))


@pytest.fixture(scope="module")
def process_pools():
    with make_process_pool(1) as small_pool, make_process_pool(3) as large_pool:
        yield small_pool, large_pool


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("vectorized", [False, True])
def test_executor_results_match_serial_results(process_pools, call, vectorized):
    run = partial(CALLS[call], evaluate_quadratics, vectorized=vectorized)
    with ThreadPoolExecutor(4) as thread_pool:
        assert all(
            are_results_equal(run(executor=executor), run())
            for executor in (*process_pools, thread_pool)
        )


@pytest.mark.parametrize("call", CALLS)
def test_random_numbers_are_independent_of_worker_count(process_pools, call):
    assert are_results_equal(
        *(CALLS[call](evaluate_noisy_quadratics, executor=executor) for executor in process_pools)
    )


@pytest.mark.parametrize("fn", [evaluate_quadratics, evaluate_noisy_quadratics])
def test_jacobian_is_accurate_with_executor(process_pools, fn):
    jacobian = szmod.jacobian(fn, X0, bounds=BOUNDS, executor=process_pools[1])
    assert np.allclose(jacobian, [X0 / 3, (X0 - 1) / 3], atol=1e-6)


def test_executor_passes_data_batches_to_workers():
    options = {"data": np.arange(9.0), "batch_size": 2, "lr": 0.1, "steps": 3, "seed": 0}
    run = partial(szmod.minimize, lambda x, z: evaluate_quadratics(x - z.mean()), X0, **options)
    with ThreadPoolExecutor(2) as thread_pool:
        assert are_results_equal(run(executor=thread_pool), run())


def test_executor_error_names_failed_probe():
    with (
        ThreadPoolExecutor(2) as thread_pool,
        pytest.raises(ValueError, match="along coordinate 1"),
    ):
        szmod.jacobian(
            lambda x: np.nan if x[1] > X0[1] else evaluate_quadratics(x), X0, executor=thread_pool
        )


def test_executor_evaluates_concurrently():
    barrier, arrivals = threading.Barrier(2), []

    def fn(x):
        # The first call is serial. The others pass the barrier only if two run concurrently.
        arrivals.append(arrivals and barrier.wait(10))
        return evaluate_quadratics(x)

    with ThreadPoolExecutor(2) as thread_pool:
        assert run_pareto_front(fn, max_evals=5, executor=thread_pool).nfev == 5


def test_worker_exception_preserves_completed_evaluations(tmp_path):
    fn = RecordingObjective(evaluate_quadratics, failing_call_index=10, error=OSError)
    with ThreadPoolExecutor(1) as thread_pool:
        with pytest.raises(OSError) as raised:
            run_pareto_front(fn, executor=thread_pool, checkpoint=tmp_path / "run")
        assert raised.value.result.nfev >= len(fn.points) - 1
        assert are_results_equal(
            run_pareto_front(fn, executor=thread_pool, checkpoint=tmp_path / "run"),
            run_pareto_front(evaluate_quadratics),
        )


def test_pareto_front_resumes_after_broken_process_pool(tmp_path):
    run = partial(
        run_pareto_front, CrashingObjective(tmp_path / "calls", 150), checkpoint=tmp_path / "run"
    )
    with make_process_pool(2) as broken_pool, pytest.raises(BrokenExecutor) as raised:
        run(executor=broken_pool)
    assert raised.value.result.nfev > 120
    with make_process_pool(2) as new_pool:
        assert are_results_equal(run(executor=new_pool), run_pareto_front(evaluate_quadratics))


def test_dask_executor_survives_killed_worker(tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with (
        distributed.LocalCluster(
            **options, dashboard_address="127.0.0.1:0", local_directory=tmp_path
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        front = run_pareto_front(
            CrashingObjective(tmp_path / "calls", 150), executor=client.get_executor()
        )
    assert (tmp_path / "calls").stat().st_size > 300
    assert are_results_equal(front, run_pareto_front(evaluate_quadratics))
