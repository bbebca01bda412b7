import numpy as np
import pytest
import torch
from helpers import are_identical
from known_fronts import BOUNDS, evaluate_quadratics

import szmod


def evaluate_tensor_quadratics(x):
    return x.square().mean(), (x - 1).square().mean()


RESULT_FACTORIES = {
    "front": lambda: szmod.pareto_front(
        evaluate_quadratics, bounds=BOUNDS, max_evals=300, constraints=lambda x: -x[0]
    ),
    "empty": lambda: szmod.pareto_front(
        evaluate_quadratics, bounds=BOUNDS, max_evals=9, constraints=lambda x: 1.0
    ),
    "tensors": lambda: szmod.pareto_front(
        evaluate_tensor_quadratics, bounds=(torch.zeros(2, 3), 1), max_evals=99
    ),
    "quasi-Newton": lambda: szmod.minimize(evaluate_quadratics, np.arange(6.0)),
    "runs": lambda: szmod.minimize(
        evaluate_tensor_quadratics, torch.ones(3, 6), lr=0.1, steps=4, runs=3
    ),
}


def get_fields(result):
    history = result.history
    return vars(result) | {"history": history if isinstance(history, list) else vars(history)}


@pytest.mark.parametrize("name", RESULT_FACTORIES)
def test_save_and_load_round_trip(name, tmp_path):
    result = RESULT_FACTORIES[name]()
    result.save(tmp_path / "result")
    loaded = type(result).load(tmp_path / "result")
    assert are_identical(get_fields(loaded), get_fields(result))
    assert list(map(type, vars(loaded).values())) == list(map(type, vars(result).values()))


@pytest.mark.parametrize(
    ("name", "columns"),
    [("front", "f0,f1,g0"), ("empty", "f0,f1,g0"), ("tensors", "f0,f1"),
     ("quasi-Newton", "f0,f1,w0,w1"), ("runs", "f0,f1,w0,w1")],
)  # fmt: skip
def test_to_csv_writes_full_precision(name, columns, tmp_path):
    result = RESULT_FACTORIES[name]()
    result.to_csv(tmp_path / "result.csv")
    header, *lines = (tmp_path / "result.csv").read_text().splitlines()
    table = np.array([line.split(",") for line in lines], float).reshape(-1, header.count(",") + 1)
    x, f = (result.X, result.F) if isinstance(result, szmod.Front) else (result.x, result.fun)
    assert header == columns + ",x0,x1,x2,x3,x4,x5"
    assert np.array_equal(table[:, :2], np.asarray(f).reshape(-1, 2))
    assert np.array_equal(table[:, -6:], np.asarray(x).reshape(-1, 6))


def test_load_and_to_csv_reject_invalid_files(tmp_path):
    path, result = tmp_path / "result", RESULT_FACTORIES["quasi-Newton"]()
    result.save(path)
    with pytest.raises(ValueError, match="is not a szmod Front, but a szmod Result"):
        szmod.Front.load(path)
    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(ValueError, match="truncated"):
        szmod.Result.load(path)
    with pytest.raises(ValueError, match="directory that exists"):
        result.to_csv(tmp_path / "no" / "result.csv")
