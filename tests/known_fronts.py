"""Objectives with known fronts. They are in a module so that worker processes can import them."""

import os
import signal

import numpy as np

from szmod.metrics import igd_plus

BOUNDS = np.full(6, -1.0), np.full(6, 2.0)
FRACTIONS = np.linspace(0, 1, 500)
QUADRATIC_FRONT = np.column_stack([FRACTIONS**2, (1 - FRACTIONS) ** 2])


def evaluate_quadratics(x):
    """x may have leading axes. The Pareto set runs from all zeros to all ones."""
    return np.stack([np.square(x).mean(-1), np.square(x - 1).mean(-1)], axis=-1)


def evaluate_noisy_quadratics(x):
    return evaluate_quadratics(x) + 1e-3 * np.random.standard_normal(2)


def compute_igd_plus(front):
    return igd_plus(evaluate_quadratics(np.asarray(front.X)), QUADRATIC_FRONT)


def are_results_equal(actual, expected):
    names = ("X", "F") if hasattr(expected, "X") else ("x", "fun", "weights")
    pairs = ((getattr(actual, name), getattr(expected, name)) for name in (*names, "nfev"))
    return all(np.array_equal(*pair) for pair in pairs)


class RecordingObjective:
    """Records its arguments, and raises `error` once, instead of call `failing_call_index`."""

    def __init__(self, fn, failing_call_index=None, error=KeyboardInterrupt):
        self.fn, self.failing_call_index, self.error, self.points = (
            fn,
            failing_call_index,
            error,
            [],
        )

    def __call__(self, x):
        if len(self.points) == self.failing_call_index:
            self.failing_call_index = None
            raise self.error
        self.points.append(x.copy())
        return self.fn(x)


class CrashingObjective:
    """Kills the process that makes call `crash_call_number`. The file `path` counts the calls."""

    def __init__(self, path, crash_call_number):
        self.path, self.crash_call_number = path, crash_call_number

    def __call__(self, x):
        with open(self.path, "ab", buffering=0) as call_log:
            call_log.write(b".")
            if call_log.tell() == self.crash_call_number:
                os.kill(os.getpid(), signal.SIGKILL)
        return evaluate_quadratics(x)
