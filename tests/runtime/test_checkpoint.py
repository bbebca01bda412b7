import itertools
import subprocess
import sys
import time

import pytest
import torch
from helpers import are_identical, f64

import szmod

PROBLEM, X0 = szmod.problems.Quadratic(torch.eye(3)), f64([1, 2, 3], [0, 1, 0])
OPTIONS = {"data": torch.arange(30.0).view(10, 3).sin(), "lr": 0.01, "update": "adam", "runs": 2}


def get_result_fields(result):
    return result.x, result.weights, result.nfev, result.nit, vars(result.history)


@pytest.mark.parametrize("fn", [PROBLEM, lambda x, z: PROBLEM(x + 0.1 * torch.rand(3), z)])
def test_minimize_resumes_with_more_steps(fn, tmp_path):
    first = szmod.minimize(fn, X0, steps=4, checkpoint=tmp_path / "run", **OPTIONS)
    resumed = szmod.minimize(fn, X0, steps=10, checkpoint=tmp_path / "run", **OPTIONS)
    assert are_identical(
        get_result_fields(resumed),
        get_result_fields(szmod.minimize(fn, X0, steps=10, seed=first.seed, **OPTIONS)),
    )


def test_checkpoint_keeps_completed_steps_after_exception(tmp_path):
    call_counter = itertools.count()

    def failing_objective(x, z):
        return PROBLEM(x, z) if next(call_counter) != 90 else 1 / 0

    options = OPTIONS | {"steps": 10, "seed": 1}
    with pytest.raises(ZeroDivisionError):
        szmod.minimize(failing_objective, X0, checkpoint=tmp_path / "run", **options)
    resumed = szmod.minimize(failing_objective, X0, checkpoint=tmp_path / "run", **options)
    assert next(call_counter) < resumed.nfev + 12
    assert are_identical(
        get_result_fields(resumed),
        get_result_fields(szmod.minimize(failing_objective, X0, **options)),
    )


CHECKPOINTING_SCRIPT = """
import sys, torch, szmod, szmod._runtime.checkpoint as checkpoint
checkpoint.Checkpoint.is_due = lambda self: True
torch.set_num_threads(int(sys.argv[2]))
szmod.minimize(lambda x: (x.sin().sum(), x.cos().sum()), torch.arange(200_000.), lr=1e-6, seed=1,
               directions=szmod.Random(2), steps=10**6, checkpoint=sys.argv[1],
               callback=lambda result: print(result.nit, flush=True))
"""


def test_minimize_resumes_after_sigkill_during_save(tmp_path):
    path, reported_step = tmp_path / "run", 0
    thread_count = str(torch.get_num_threads())  # it affects the rounding of the objective's sums
    for delay in (0.0, 0.003, 0.011):
        with subprocess.Popen(
            [sys.executable, "-c", CHECKPOINTING_SCRIPT, path, thread_count], stdout=subprocess.PIPE
        ) as child:
            step = int(child.stdout.readline())
            time.sleep(delay)
            child.kill()
        assert step > reported_step
        reported_step = step

    saved_step = torch.load(path)["progress"]["step"]
    assert saved_step >= reported_step

    def finish_run(**options):
        def fn(x):
            return x.sin().sum(), x.cos().sum()

        step_options = {"steps": saved_step + 5, "directions": szmod.Random(2)}
        return get_result_fields(
            szmod.minimize(fn, torch.arange(200_000.0), lr=1e-6, seed=1, **step_options, **options)
        )

    assert are_identical(finish_run(checkpoint=path), finish_run())


def test_invalid_checkpoint_is_rejected_and_unchanged(tmp_path):
    path = tmp_path / "run"
    szmod.minimize(PROBLEM, X0, steps=400, checkpoint=path, seed=0, **OPTIONS)
    valid = path.read_bytes()
    torch.save({"weights": 1}, path)
    middle = len(valid) // 2
    corrupted = valid[:middle] + bytes([valid[middle] ^ 1]) + valid[middle + 1 :]
    for content, overrides, message in [
        (path.read_bytes(), {}, "is not a szmod checkpoint"),
        (valid[:middle], {}, "truncated"),
        (b"", {}, "truncated"),
        (corrupted, {}, "damaged"),
        (valid, {"lr": 0.02}, "lr=0.01, but this call has 0.02"),
        (valid, {"seed": 5}, "seed=0"),
        (valid, {"data": OPTIONS["data"] + 1}, "made with data="),
        (valid, {"x0": X0 + 1}, "made with x0="),
        (valid, {"weighting": szmod.MGDA()}, "made with weighting=Balanced"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            szmod.minimize(PROBLEM, **{"x0": X0, "checkpoint": path} | OPTIONS | overrides)
        assert path.read_bytes() == content
    with pytest.raises(ValueError, match="directory that exists"):
        szmod.minimize(PROBLEM, X0, checkpoint=tmp_path / "no" / "run", **OPTIONS)
