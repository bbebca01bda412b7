"""Solvers are generators, which turn a StopIteration that passes through into a RuntimeError."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from known_fronts import BOUNDS, RecordingObjective, evaluate_quadratics

import szmod

X0 = np.linspace(-1, 2, 6)
CALLS = {
    "jacobian": partial(szmod.jacobian, x=X0),
    "lr": partial(szmod.minimize, x0=X0, lr=0.1, steps=2, seed=0),
    "no lr": partial(szmod.minimize, x0=X0, steps=2, seed=0),
    "front": partial(szmod.pareto_front, bounds=BOUNDS, max_evals=60, seed=0),
}


@pytest.mark.parametrize("backend", ["sequential", "batched", "executor"])
@pytest.mark.parametrize("name", CALLS)
def test_stop_iteration_from_any_call_propagates_unchanged(name, backend):
    with ThreadPoolExecutor(1) as thread_pool:
        executor = thread_pool if backend == "executor" else None
        run = partial(CALLS[name], vectorized=backend == "batched", executor=executor)
        run(fn := RecordingObjective(evaluate_quadratics))
        for call_index in range(len(fn.points)):
            error = StopIteration("no more batches")
            with pytest.raises(StopIteration) as raised:
                run(RecordingObjective(evaluate_quadratics, call_index, error))
            assert raised.value is error
            assert name == "jacobian" or error.result.status is szmod.Status.ERROR


@pytest.mark.parametrize("method", ["step", "backward"])
@pytest.mark.parametrize(
    ("directions", "call_count"), [(None, 9), (szmod.Random(2), 8), (szmod.Autograd(), 1)], ids=repr
)
def test_stop_iteration_from_closure_propagates_unchanged(method, directions, call_count):
    x, error = torch.ones(3, dtype=torch.float64), StopIteration("no more batches")

    def closure(call_counter, failing_call_index):
        if next(call_counter) == failing_call_index:
            raise error
        return x.exp().sum()

    for call_index in range(call_count):
        step = getattr(szmod.SZMOD([x], 0.1, directions=directions, seed=0), method)
        with pytest.raises(StopIteration) as raised:
            step(partial(closure, itertools.count(), call_index))
        assert raised.value is error
        assert x.tolist() == [1, 1, 1]
