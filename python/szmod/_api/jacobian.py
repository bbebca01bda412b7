"""One sweep, as a function."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

from szmod._api.objective import check_run_options, check_smoothing, copy_start, make_function
from szmod._core.arrays import to_real_tensor
from szmod._core.bounds import parse_bounds
from szmod._core.validation import check_bool
from szmod._core.variables import ParameterSpec, Variables
from szmod._differences.bases import Basis
from szmod._differences.calibration import estimate_noise
from szmod._differences.estimator import JacobianEstimator
from szmod._differences.step_sizes import Scales, StepSizes
from szmod._evaluation.evaluator import Evaluator, make_backend
from szmod._evaluation.guards.precision import ProbingMode
from szmod._runtime.driver import serve_requests

MAX_VARIABLES = 10**7


def jacobian(
    fn: Callable[..., Any],
    x: Any,
    *,
    smoothing: float | None = None,
    central: bool = False,
    bounds: Any = None,
    vectorized: bool = False,
    executor: Executor | None = None,
) -> Any:
    """Estimate the Jacobian of `fn` at `x` by finite differences.

    Args:
        fn: `fn(x)` returns the M objectives.
        x: A tensor; or a NumPy array or a list, and then `fn` and the result use NumPy.
        smoothing: The step size; by default it suits the dtype, x and the noise.
        central: Whether to probe on both sides, for twice the evaluations and less error.
        bounds: `(low, high)`, which no probe leaves.
        vectorized: Whether `fn` takes x with a leading axis of points, and returns points x M.
        executor: Evaluates the points, as many at once as it has workers.

    Returns:
        An array of shape (M, *x.shape): float64 for a float64 x, and else float32.

    Raises:
        TypeError, ValueError: An argument or what `fn` returns is invalid.
        NonFiniteError: x, an objective or a derivative is NaN or infinite.

    Example:
        >>> import szmod
        >>> szmod.jacobian(lambda x: (x[0] * x[1], x[1] ** 2), [2.0, 3.0]).round(4)
        array([[3., 2.],
               [0., 6.]])
    """
    check_run_options(executor)
    if (size := to_real_tensor("x", x).numel()) > MAX_VARIABLES:
        raise ValueError(
            f"x has {size:,} variables, and a Jacobian takes an evaluation for each; "
            f"the limit is {MAX_VARIABLES:,}. SZMOD.backward can use szmod.Random or "
            "szmod.Coordinates(block=...) instead, and szmod.compile makes probes fast"
        )
    points, spec = copy_start("x", x, box := parse_bounds(bounds))
    variables = Variables([ParameterSpec(points[0], "x", 0, box, check_smoothing(smoothing))])
    function = make_function(fn, spec, vectorized)
    evaluator = Evaluator(make_backend(function, executor=executor))
    # The derivative of a piecewise-constant objective is zero; only descent has use for another.
    sizes = StepSizes(variables, check_bool("central", central), Scales({}, {}, plateau=0.0))
    with ProbingMode():
        if not function.native:
            serve_requests(estimate_noise(sizes, (), (None, 0, 0)), evaluator.evaluate)
        requests = JacobianEstimator(Basis(sizes)).estimate((), (None, 0, 0))
        estimate = serve_requests(requests, evaluator.evaluate)
    estimate.check_finite()
    return spec.to_output_type(estimate.jacobian.view(-1, *spec.shape))
