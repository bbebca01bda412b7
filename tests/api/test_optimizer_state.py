"""SZMOD's state can be saved, copied and loaded."""

import copy
import io
import subprocess
import sys
import textwrap

import pytest
import torch
from helpers import (
    are_identical,
    f64,
    make_quadratic_objectives,
    take_snapshot,
)

import szmod

DROPOUT_TRAINING_SCRIPT = """
    import sys, torch, szmod
    first, last, path = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    stored = torch.load(path, weights_only=True) if first else {}
    for i, (rule, directions) in enumerate([
        (None, szmod.Random(4)), (szmod.MoCo(), szmod.Coordinates(block=5)), (szmod.MGDA(), None)
    ]):
        torch.manual_seed(first)
        model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout(0.3)).bfloat16()
        optimizer = szmod.SZMOD(model.parameters(), 0.01, weighting=rule, directions=directions,
                                update="adam", bounds=(-torch.ones(1).numpy(), 1))
        if first:
            model.load_state_dict(stored[i][0])
            optimizer.load_state_dict(stored[i][1])
        for step in range(first, last):
            batch = torch.arange(step, step + 12).view(4, 3).sin().bfloat16()
            optimizer.step(lambda: model(batch).float().square().mean(0))
        stored[i] = dict(model.state_dict()), optimizer.state_dict()
    torch.save(stored, path)
"""


def test_optimizer_resumes_bitwise_in_new_process(tmp_path):
    for start_step, stop_step, name in (
        (0, 10, "uninterrupted"),
        (0, 4, "resumed"),
        (4, 10, "resumed"),
    ):
        script = textwrap.dedent(DROPOUT_TRAINING_SCRIPT)
        subprocess.run(
            [sys.executable, "-c", script, str(start_step), str(stop_step), tmp_path / name],
            check=True,
        )
    assert are_identical(torch.load(tmp_path / "resumed"), torch.load(tmp_path / "uninterrupted"))


def test_optimizer_copies_step_independently():
    x, fn = f64(1, 2), make_quadratic_objectives(f64([0, 0], [3, 1]))
    optimizer = szmod.SZMOD([x], 0.1, update="adam", directions=szmod.Random(2))
    optimizer.step(lambda: fn(x))
    torch.save((x, optimizer), file := io.BytesIO())
    file.seek(0)
    pairs = [copy.deepcopy((x, optimizer)), torch.load(file, weights_only=False), (x, optimizer)]
    for parameter, copied_optimizer in pairs:
        copied_optimizer.step(lambda parameter=parameter: fn(parameter))
    assert are_identical(pairs[0][0], x)
    assert are_identical(pairs[1][0], x)


def test_load_state_dict_rejects_incompatible_state():
    x = torch.ones(2)
    optimizer = szmod.SZMOD([x], 0.1)
    optimizer.step(lambda: x)
    initial_state = take_snapshot(optimizer)
    for state, message in [
        (torch.optim.SGD([x], 0.5).state_dict(), "not one of SZMOD"),
        (szmod.SZMOD([torch.ones(3)], 0.5).state_dict(), r"has shapes \[\[3\]\]"),
        (szmod.SZMOD([x], 0.5, weighting=szmod.MGDA()).state_dict(), "has weighting 'MGDA'"),
        ({"szmod": {"version": 99}}, "format version 99"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)
    assert are_identical(take_snapshot(optimizer), initial_state)
