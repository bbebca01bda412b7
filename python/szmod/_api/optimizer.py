"""SZMOD as a torch optimizer."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from szmod._api import parameter_groups
from szmod._core.config import ADAM_BETAS, StepConfig
from szmod._core.counter import EvaluationCounter
from szmod._core.directions import Directions
from szmod._core.function import Function, FusedObjective
from szmod._core.validation import (
    check_argument,
    check_choice,
    check_integer,
    check_number,
    check_type,
    format_value,
)
from szmod._core.weighting import Weighting
from szmod._evaluation.backends.distributed import DistributedBackend
from szmod._evaluation.evaluator import Evaluator, make_backend
from szmod._evaluation.guards.precision import ProbingMode
from szmod._evaluation.guards.randomness import hash_to_seed
from szmod._evaluation.guards.side_effects import SideEffectGuard
from szmod._runtime.driver import serve_requests
from szmod._solvers.step import Step, StepState
from szmod_ext import RuleState

STATE_VERSION = 1

Closure = Callable[..., Any]


class SZMOD(Optimizer):
    """Minimizes several losses at once, from their values alone.

    Args:
        params: Tensors or parameter groups. A group may set `lr`, `smoothing`, `bounds`, `betas`.
        lr: The learning rate.
        weighting: The weight rule; `Balanced()` by default.
        directions: Where derivatives are estimated; `Coordinates()` by default.
        weight_directions: Other, usually fewer, directions for the weight rule alone.
        smoothing: The finite-difference step size; by default it suits the dtypes, the parameters
            and the noise.
        central: Whether to probe on both sides, for twice the evaluations and less error.
        bounds: `(low, high)`, each a number, None or an array that broadcasts to each tensor.
        update: "sgd" or "adam".
        seed: Fixes all randomness. By default it follows `torch.manual_seed`.
        process_group: Ranks that train together. They start from rank 0's parameters and seed.
        split: What those ranks divide: "data" (losses are averaged) or "probes" (same data).

    Raises:
        TypeError, ValueError: An argument is invalid.

    Example:
        >>> import szmod, torch
        >>> x = torch.tensor([3.0, -2.0])
        >>> optimizer = szmod.SZMOD([x], lr=0.2)
        >>> for _ in range(200):
        ...     losses = optimizer.step(lambda: (x.square().sum(), (x - 1).square().sum()))
        >>> bool((x[0] - x[1]).abs() < 0.01)  # the Pareto set is a segment of the diagonal
        True
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        *,
        weighting: Weighting | None = None,
        directions: Directions | None = None,
        weight_directions: Directions | None = None,
        smoothing: float | None = None,
        central: bool = False,
        bounds: Any = None,
        update: str = "sgd",
        seed: int | None = None,
        process_group: "dist.ProcessGroup | None" = None,
        split: str = "data",
    ) -> None:
        self._config = StepConfig(weighting, directions, weight_directions, central, update)
        if seed is None:
            seed = hash_to_seed(torch.get_rng_state().numpy().tobytes(), 7)
        self._state = StepState(check_integer("seed", seed, 0))
        self._split, self._nfev = check_choice("split", split, "data", "probes"), 0
        expected = () if isinstance(params, np.ndarray | range) else Iterable
        check_type("params", params, expected, "tensors or parameter groups")
        if process_group is not None:
            check_type("process_group", process_group, dist.ProcessGroup, "a ProcessGroup")
        self._group = process_group
        self._orders: dict[int, list[int]] = {}  # of each tensor's axes, in its flat state
        self._reset(())
        defaults = {"lr": lr, "smoothing": smoothing, "bounds": bounds, "betas": ADAM_BETAS}
        super().__init__(params, parameter_groups.check_group(defaults))
        if process_group is not None:
            seeds = torch.tensor(self._state.seed, device=self.param_groups[0]["params"][0].device)
            dist.broadcast(seeds, group=process_group, group_src=0)
            self._state.seed = int(seeds)

    def _reset(self, random_sources: Sequence[str]) -> None:
        """Drops all that can be rebuilt from the stored state."""
        stream = self._group.rank() if self._group and self._split == "data" else 0
        self._guard = SideEffectGuard(random_sources, stream)
        self._step: Step | None = None
        self._layout: list[object] = []
        self._closure_code: object = None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            param_group.update(parameter_groups.check_group(self.defaults | param_group))
        super().add_param_group(param_group)
        for tensor in self.param_groups[-1]["params"] if self._group else ():
            shared = tensor.detach().contiguous()
            dist.broadcast(shared, group=self._group, group_src=0)
            tensor.detach().copy_(shared)

    @property
    def weights(self) -> Tensor | None:
        """The simplex weights on the objectives as they were given; None until M is known."""
        if self._state.rule is not None:
            return RuleState.get_weights(self._state.rule).to("cpu", copy=True)
        initial = self._config.weighting.initial
        return None if initial is None else torch.tensor(initial, dtype=torch.float64, device="cpu")

    @property
    def smoothing(self) -> dict[Tensor, Tensor]:
        """For each trained parameter, how far a probe moves each element; empty before a step."""
        if self._step is None or (sizes := self._step.estimator.basis.compute_step_sizes()) is None:
            return {}
        return dict(zip(self._step.variables.parameter_tensors, sizes, strict=True))

    @property
    def nfev(self) -> int:
        """How often this process has called the closure in completed steps."""
        return self._nfev

    def step(self, closure: Closure | None = None, samples: Sequence[Any] | None = None) -> Tensor:  # type: ignore[override]
        """Take one step. If it raises, the parameters and the optimizer are unchanged.

        Args:
            closure: `closure()` returns the M losses, and does not call `backward()`.
            samples: With them, it is `closure(z)`. Three samples give the paper's step, and one
                gives one sweep.

        Returns:
            The losses from before the step, on the last sample.

        Raises:
            TypeError, ValueError: An argument or what `closure` returns is invalid.
            NonFiniteError: A loss, a derivative or the update is NaN or infinite.
        """
        return self._run_step(closure, samples, updates_x=True)

    def backward(self, closure: Closure, samples: Sequence[Any] | None = None) -> Tensor:
        """Like `step`, but add the gradient estimate to `.grad` for another optimizer to use.

        Args:
            closure: As in `step`.
            samples: As in `step`.

        Returns:
            The losses, on the last sample.

        Raises:
            TypeError, ValueError, NonFiniteError: As in `step`.
        """
        return self._run_step(closure, samples, updates_x=False)

    def _run_step(self, closure: Any, samples: Sequence[Any] | None, updates_x: bool) -> Tensor:
        if samples is not None:
            is_valid = isinstance(samples, tuple | list) and len(samples) in (1, 3)
            requirement = "samples must be a tuple of one or three samples, such as (batch,)"
            check_argument(is_valid, requirement, samples)
        check_type("closure", closure, Callable, "a function that returns the losses")
        step, evaluator = self._prepare_step(updates_x), self._make_evaluator(closure)
        variables, step_count = step.variables, self._state.step
        if may_be_noisy := not isinstance(closure, FusedObjective):
            self._config.check_coordinate_count(variables.size)
        arguments = [()] if samples is None else [(sample,) for sample in samples]
        try:
            with ProbingMode():
                requests = step.run(arguments, may_be_noisy, updates_x)
                summary, gradient = serve_requests(requests, evaluator.evaluate)
                for i, part in enumerate(() if gradient is None else variables.split(gradient)):
                    tensor = variables.parameter_tensors[i]
                    estimate = variables.unflatten(i, part.to(tensor.dtype))
                    tensor.grad = estimate if tensor.grad is None else tensor.grad.add_(estimate)
        except RuntimeError as error:
            if "does not require grad" not in str(error):
                raise
            raise RuntimeError(
                "the closure must not call backward(): szmod needs no gradients, so only return "
                "the losses. For a derivative inside a loss, use torch.enable_grad()"
            ) from error
        finally:
            self._guard.finish(success := self._state.step > step_count)
            self._nfev += evaluator.backend.counter.count * success
            if updates_x:
                variables.mark_changed()
        return summary[1:].to(evaluator.backend.parser.dtype, copy=True)

    def _prepare_step(self, updates_x: bool) -> Step:
        layout, state = parameter_groups.get_layout(self.param_groups), self._state
        if self._step is None or layout != self._layout or state.rule is None:
            variables, self._group_indices = parameter_groups.select_variables(self.param_groups)
            if state.rule is not None and state.rule.is_inference():
                state.load_state_dict(state.state_dict())  # copies may be changed in any mode
            parameter_groups.reorder_state(state, variables, self._orders)
            self._step, self._layout = Step(variables, self._config, state), layout
        self._step.variables.copy_from_parameters()
        if updates_x:
            groups, indices = self.param_groups, self._group_indices
            rates = [check_number("lr", group["lr"]) for group in groups]
            betas = [
                parameter_groups.check_betas(group["betas"])
                for group in groups
                if self._config.adam
            ]
            tensor_betas = [betas[i] for i in indices] if betas else None
            self._step.set_rates([rates[i] for i in indices], max(rates), tensor_betas)
        return self._step

    def _make_evaluator(self, closure: Closure) -> Evaluator:
        code = getattr(closure, "__code__", type(closure))
        self._guard.trace_next_call |= code is not self._closure_code
        self._closure_code, counter, group = code, EvaluationCounter(), self._group
        # Until a step has succeeded, even the number of losses may change.
        if self._state.rule is not None:
            counter.objective_count = RuleState.get_objective_count(self._state.rule)
        shard = (group.rank(), group.size()) if group and self._split == "probes" else (0, 1)
        backend = make_backend(Function(closure), counter, shard=shard)
        backend = DistributedBackend(backend, group, self._split) if group else backend
        return Evaluator(backend, self._guard)

    def _describe(self) -> dict[str, Any]:
        """What stored state must agree in."""
        shapes = [list(tensor.shape) for group in self.param_groups for tensor in group["params"]]
        rule = type(self._config.weighting).__name__
        return {"weighting": rule, "update": self._config.update, "shapes": shapes}

    def state_dict(self) -> dict[str, Any]:
        # torch would cast entries under "state" to each parameter's dtype when loading them.
        private = {
            "version": STATE_VERSION, "description": self._describe(), "nfev": self._nfev,
            "state": self._state.state_dict(), "random_sources": self._guard.random_sources,
            "orders": dict(self._orders) if self._state.step else {},
        }  # fmt: skip
        # It is added in a hook, so that the user's own hooks see it.
        with self.register_state_dict_post_hook(lambda _, rest: rest | {"szmod": private}, True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_argument(isinstance(state_dict, dict), "state_dict is not one of SZMOD", state_dict)
        private, state = {}, StepState(0)

        def check_state(_: Optimizer, loaded: dict[str, Any]) -> None:
            is_valid = isinstance(loaded.get("szmod"), dict)
            check_argument(is_valid, "state_dict is not one of SZMOD", loaded)
            private.update(loaded["szmod"])
            if (version := private.get("version")) != STATE_VERSION:
                raise ValueError(f"state_dict has format version {version}, not {STATE_VERSION}")
            for name, expected in self._describe().items():
                if (actual := private["description"][name]) != expected:
                    raise ValueError(
                        f"state_dict has {name} {format_value(actual)}, "
                        f"but this optimizer has {format_value(expected)}"
                    )
            state.load_state_dict(private["state"])

        def apply_state(_: Optimizer) -> None:
            self._state, self._nfev, self._orders = state, private["nfev"], dict(private["orders"])
            self._reset(private["random_sources"])

        with (
            self.register_load_state_dict_pre_hook(check_state),
            self.register_load_state_dict_post_hook(apply_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        names = ("_config", "_state", "_nfev", "_orders", "_group", "_split")
        private = {name: vars(self)[name] for name in names}
        return super().__getstate__() | private | {"random_sources": self._guard.random_sources}

    def __setstate__(self, state: dict[str, Any]) -> None:
        sources = state.pop("random_sources", ())
        super().__setstate__(state)
        self.defaults.pop("differentiable", None)
        self._reset(sources)
