"""Files that 0.1.0 wrote load completely, and their runs resume without repeating evaluations."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import are_identical, assert_close
from known_fronts import are_results_equal

import szmod

# The problems and settings that the files were written with.
BOUNDS = np.full(6, -2.0), np.full(6, 2.0)
DATA = torch.linspace(-1, 1, 120, dtype=torch.float64).reshape(20, 6).cos()
OPTIMIZER_OPTIONS = {
    "default": {},
    "adam_random": {"update": "adam", "directions": szmod.Random(4)},
    "moco_block": {"weighting": szmod.MoCo(), "directions": szmod.Coordinates(block=3)},
}


class CountingObjective:
    call_count = 0

    def __call__(self, x):
        self.call_count += 1
        return np.mean(x**2), np.mean((x - 1) ** 2)


def compute_sampled_losses(x, z):
    return (x - z).square().mean(), (x + z).square().mean()


def find_front(fn, max_evals, checkpoint, callback=None):
    options = {"bounds": BOUNDS, "constraints": lambda x: x[0] - 0.5, "seed": 1}
    return szmod.pareto_front(
        fn, max_evals=max_evals, checkpoint=checkpoint, callback=callback, **options
    )


def assert_on_pareto_set(front):
    """The Pareto set is t * (1, ..., 1) for t from 0 to 1."""
    assert len(front.X) > 20
    assert np.median(front.X.std(1)) < 0.01


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(Path(__file__).parent / "stored_v1", tmp_path / "stored")


@pytest.fixture
def expected(directory):
    return dict(np.load(directory / "expected.npz"))


def test_result_load_reads_version_1(directory, expected):
    result = szmod.Result.load(directory / "result.szmod")
    assert_close(result.x, expected["x"], 0)
    assert_close(result.fun, expected["fun"], 0)
    assert (result.nit, len(result.history), result.seed, result.success) == (30, 30, 1, True)


def test_front_load_and_finished_checkpoint_return_stored_front(directory, expected):
    fn = CountingObjective()
    resumed = find_front(fn, 500, directory / "front.checkpoint")
    for front in (szmod.Front.load(directory / "front.szmod"), resumed):
        assert are_identical([front.X, front.F, front.G], [expected[name] for name in "XFG"])
    assert fn.call_count == 0


def test_minimize_with_lr_resumes(directory, expected):
    x0, options = torch.ones(6, dtype=torch.float64), {"data": DATA, "lr": 0.1, "seed": 1}
    stored, resumed, uninterrupted = (
        szmod.minimize(compute_sampled_losses, x0, steps=steps, checkpoint=checkpoint, **options)
        for steps, checkpoint in (
            (30, directory / "stepped.checkpoint"),
            (40, directory / "stepped.checkpoint"),
            (40, None),
        )
    )
    assert_close(stored.x, expected["x"], 0)
    assert_close(resumed.x, uninterrupted.x, 1e-6)
    assert len(resumed.history) == 40


def test_minimize_without_lr_resumes(directory):
    fn, options = CountingObjective(), {"preference": [1, 4], "seed": 1}
    checkpoint = directory / "searched_stopped.checkpoint"
    result = szmod.minimize(fn, np.linspace(-2, 2, 6), checkpoint=checkpoint, **options)
    assert result.success
    assert_close(result.x, np.full(6, 2 / 3), 1e-2)
    assert fn.call_count == result.nfev - 40


def test_interrupted_pareto_front_resumes(directory):
    fn = CountingObjective()
    front = find_front(fn, 600, directory / "front_stopped.checkpoint")
    assert_on_pareto_set(front)
    assert fn.call_count == front.nfev - 300


def test_ask_tell_resumes(directory, expected):
    fn, checkpoint = CountingObjective(), directory / "asktell.checkpoint"
    search = szmod.AskTell(bounds=BOUNDS, max_evals=600, seed=1, checkpoint=checkpoint)
    while not search.done:
        ids, points = search.ask(7)
        search.tell(ids, [fn(x) for x in points])
    front = search.result()
    assert_on_pareto_set(front)
    assert fn.call_count == front.nfev - expected["told"]


@pytest.mark.parametrize("name", OPTIMIZER_OPTIONS)
def test_optimizer_resumes(directory, name):
    def train(steps, stored=None):
        model = torch.nn.Linear(6, 1).double()
        torch.nn.init.ones_(model.weight), torch.nn.init.zeros_(model.bias)
        optimizer = szmod.SZMOD(model.parameters(), lr=0.02, seed=1, **OPTIMIZER_OPTIONS[name])
        if stored:
            model.load_state_dict(stored["model"])
            optimizer.load_state_dict(stored["optimizer"])
            assert are_identical(optimizer.weights, stored["weights"])
            assert optimizer.nfev == stored["nfev"]
        for _ in range(steps):
            optimizer.step(lambda: compute_sampled_losses(model(DATA), DATA[:, :1] + 1))
        return model.weight

    assert_close(train(3, torch.load(directory / f"{name}.pt")), train(8), 1e-6)


def read_format_version(path):
    return torch.load(path, weights_only=True)["version"]


@pytest.mark.parametrize(
    ("result_type", "name", "status"),
    [
        (szmod.Result, "result.szmod", szmod.Status.MAX_STEPS),
        (szmod.Front, "front.szmod", szmod.Status.MAX_EVALS),
    ],
)
def test_loaded_result_has_status_and_saves_as_version_2(directory, result_type, name, status):
    path = directory / name
    for version in (1, 2):
        assert read_format_version(path) == version
        result = result_type.load(path)
        assert result.status is status
        # Version 1 did not record these.
        assert (result.backend, result.smoothing) == (None, None)
        result.save(path)


def resume_minimize_with_lr(checkpoint, callback):
    x0, options = torch.ones(6, dtype=torch.float64), {"data": DATA, "lr": 0.1, "seed": 1}
    return szmod.minimize(
        compute_sampled_losses, x0, steps=40, checkpoint=checkpoint, callback=callback, **options
    )


def resume_minimize_without_lr(checkpoint, callback):
    x0, options = np.linspace(-2, 2, 6), {"preference": [1, 4], "seed": 1}
    fn = CountingObjective()
    return szmod.minimize(fn, x0, checkpoint=checkpoint, callback=callback, **options)


def resume_front(checkpoint, callback):
    return find_front(CountingObjective(), 900, checkpoint, callback)


def resume_ask_tell(checkpoint, callback):
    search = szmod.AskTell(bounds=BOUNDS, max_evals=600, seed=1, checkpoint=checkpoint)
    while not search.done:
        ids, points = search.ask(50)
        search.tell(ids, list(map(CountingObjective(), points)))
        if callback and callback(search.result()):
            break
    return search.result()


@pytest.mark.parametrize(
    ("name", "resume", "status"),
    [
        ("stepped", resume_minimize_with_lr, szmod.Status.MAX_STEPS),
        ("searched_stopped", resume_minimize_without_lr, szmod.Status.CONVERGED),
        ("front", resume_front, szmod.Status.MAX_EVALS),
        ("front_stopped", resume_front, szmod.Status.MAX_EVALS),
        ("asktell", resume_ask_tell, szmod.Status.MAX_EVALS),
    ],
)
def test_resumed_checkpoint_is_saved_as_version_2_and_resumes(directory, name, resume, status):
    path = directory / f"{name}.checkpoint"
    assert read_format_version(path) == 1
    expected = resume(shutil.copy(path, directory / "copy"), None)
    stopped = resume(path, lambda _: True)
    assert stopped.nfev < expected.nfev
    assert read_format_version(path) == 2
    actual = resume(path, None)
    assert actual.status is expected.status is status
    assert are_results_equal(actual, expected)
