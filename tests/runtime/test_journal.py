"""Interrupted searches keep every evaluation, and resume exactly."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import are_identical, assert_close, f64
from known_fronts import (
    BOUNDS,
    RecordingObjective,
    are_results_equal,
    compute_igd_plus,
    evaluate_noisy_quadratics,
    evaluate_quadratics,
)

import szmod
from szmod._runtime.journal import Journal

run_pareto_front = partial(szmod.pareto_front, bounds=BOUNDS, max_evals=900, seed=1)
run_minimize = partial(szmod.minimize, x0=np.arange(4.0), preference=[1, 2], seed=1)


@pytest.fixture(params=["replays all", "replays one round"])
def snapshot_policy(request, monkeypatch):
    if request.param == "replays one round":
        monkeypatch.setattr(
            Journal, "_next_snapshot_time", property(lambda _: 0, lambda *_: None), raising=False
        )


@pytest.mark.parametrize("search", [run_pareto_front, run_minimize])
@pytest.mark.parametrize("objective", [evaluate_quadratics, evaluate_noisy_quadratics])
def test_resume_neither_repeats_nor_changes_evaluations(
    snapshot_policy, search, objective, tmp_path
):
    fn, expected = RecordingObjective(objective), search(objective)
    for call_index, error in [(0, OSError), (3, KeyboardInterrupt), (45, OSError), (300, OSError)]:
        fn.failing_call_index, fn.error = call_index, error
        with pytest.raises(error) as raised:
            search(fn, checkpoint=tmp_path / "run")
        assert (raised.value.result.nfev, raised.value.result.success) == (call_index, False)
    for _ in range(2):
        assert are_results_equal(search(fn, checkpoint=tmp_path / "run", seed=None), expected)
        assert len(fn.points) == expected.nfev


def test_keyboard_interrupt_holds_partial_front():
    with pytest.raises(KeyboardInterrupt) as raised:
        run_pareto_front(fn := RecordingObjective(evaluate_quadratics, failing_call_index=20))
    values = evaluate_quadratics(np.array(fn.points))
    assert np.array_equal(raised.value.result.F.min(0), values.min(0))


def test_pareto_front_resumes_with_larger_max_evals(tmp_path):
    first = run_pareto_front(evaluate_quadratics, max_evals=200, checkpoint=tmp_path / "run")
    second = run_pareto_front(
        fn := RecordingObjective(evaluate_quadratics), checkpoint=tmp_path / "run"
    )
    assert (len(fn.points), second.nfev) == (700, 900)
    assert compute_igd_plus(second) < min(compute_igd_plus(first), 0.003)


def test_diverging_replay_keeps_values_with_their_points(tmp_path, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        run_pareto_front(
            RecordingObjective(evaluate_quadratics, failing_call_index=300),
            checkpoint=tmp_path / "run",
        )
    # Simulates rounding on another machine, which changes the points that the search requests.
    monkeypatch.setattr("szmod._solvers.local_search.INITIAL_LENGTHS", np.geomspace(0.2, 9, 8))
    front = run_pareto_front(
        fn := RecordingObjective(evaluate_quadratics), checkpoint=tmp_path / "run"
    )
    assert (len(fn.points), front.nfev) == (600, 900)
    assert np.array_equal(front.F, evaluate_quadratics(front.X))


@pytest.mark.parametrize("max_evals", [5, 40, 310, 5000])
def test_resume_with_different_max_evals_keeps_all_evaluations(max_evals, tmp_path):
    with pytest.raises(KeyboardInterrupt) as raised:
        run_pareto_front(
            fn := RecordingObjective(evaluate_quadratics, failing_call_index=300),
            checkpoint=tmp_path / "run",
        )
    front = run_pareto_front(fn, max_evals=max_evals, checkpoint=tmp_path / "run")
    assert 300 <= front.nfev == len(fn.points) <= max(max_evals, 300)
    assert compute_igd_plus(front) <= compute_igd_plus(raised.value.result)


def test_callback_exception_leaves_checkpoint_valid(tmp_path):
    def callback(front):
        szmod.metrics.hypervolume(front, [1, 1 if front.nfev < 300 else np.nan])

    with pytest.raises(szmod.NonFiniteError):
        run_pareto_front(
            fn := RecordingObjective(evaluate_quadratics),
            callback=callback,
            checkpoint=tmp_path / "run",
        )
    assert run_pareto_front(fn, checkpoint=tmp_path / "run").nfev == len(fn.points)


def test_failed_save_raises_with_partial_result(tmp_path, monkeypatch):
    def make_save_fail(front):
        monkeypatch.setattr(torch, "save", Mock(side_effect=OSError("no space")))

    with pytest.raises(OSError, match="no space") as raised:
        run_pareto_front(evaluate_quadratics, callback=make_save_fail, checkpoint=tmp_path / "run")
    assert len(raised.value.result.X) > 0
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_checkpoint_with_corrupt_entry_name_is_rejected(tmp_path):
    run_pareto_front(evaluate_quadratics, max_evals=5, checkpoint=(path := tmp_path / "run"))
    path.write_bytes(path.read_bytes().replace(b"data.pkl", b"\xffata.pkl"))
    with pytest.raises(ValueError, match="is truncated, damaged or not"):
        run_pareto_front(evaluate_quadratics, checkpoint=path)


CRASHING_SCRIPT = """
import sys, szmod, szmod._runtime.checkpoint as checkpoint
from known_fronts import BOUNDS, CrashingObjective
checkpoint.Checkpoint.is_due = lambda self: True
szmod.pareto_front(CrashingObjective(sys.argv[1] + ".calls", 400), bounds=BOUNDS, max_evals=900,
                   seed=1, checkpoint=sys.argv[1])
"""


def test_pareto_front_resumes_after_sigkill(tmp_path):
    command = [sys.executable, "-c", CRASHING_SCRIPT, tmp_path / "run"]
    assert subprocess.run(command, cwd=Path(__file__).parents[1]).returncode == -9
    assert are_results_equal(
        run_pareto_front(
            fn := RecordingObjective(evaluate_quadratics), checkpoint=tmp_path / "run"
        ),
        run_pareto_front(evaluate_quadratics),
    )
    assert len(fn.points) < 700


def test_checkpoint_with_different_settings_is_rejected(tmp_path):
    run_pareto_front(evaluate_quadratics, max_evals=50, checkpoint=tmp_path / "run")
    for other_search in (
        run_minimize,
        partial(run_pareto_front, bounds=(BOUNDS[0], 3)),
        partial(run_pareto_front, n_points=5),
    ):
        with pytest.raises(ValueError, match="was made with"):
            other_search(evaluate_quadratics, checkpoint=tmp_path / "run")


@pytest.mark.parametrize("offset", [0.0, 1e9, 1e15])
def test_compiled_search_with_large_offset_resumes_exactly(
    snapshot_policy, offset, tmp_path, monkeypatch
):
    """Compiled probes return differences, which adding `offset` to them would round away."""
    monkeypatch.setenv("SZMOD_CACHE_DIR", str(tmp_path.parent / "compiled"))
    x0, scales = f64(3, -1, 0.5, 2), f64(1, 3, 10, 30)
    fn = szmod.compile(lambda x: (scales * (x - 1).square()).sum() * 1e4 + offset)
    run = partial(szmod.minimize, fn, x0, seed=1)
    expected = run()
    assert expected.backend is szmod.Backend.COMPILED
    assert expected.nit > 3
    assert_close(expected.x, np.ones(4), 0.01)

    def interrupt(intermediate):
        if intermediate.nit == step_count:
            raise KeyboardInterrupt

    for step_count in (1, 2, 3):
        with pytest.raises(KeyboardInterrupt):
            run(callback=interrupt, checkpoint=tmp_path / "run")
        assert run(checkpoint=shutil.copy(tmp_path / "run", tmp_path / "copy")).nit > step_count
    for path in (tmp_path / "run", tmp_path / "copy"):
        actual = run(checkpoint=path)
        assert are_results_equal(actual, expected)
        assert are_identical(vars(actual.history), vars(expected.history))
