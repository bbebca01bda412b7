"""Divides a sweep among the ranks of a process group. They exchange losses or Jacobians only."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from szmod._core.requests import Evaluations, ProbeRequest, Request, ValueRequest, Values
from szmod._evaluation.backends.base import EvaluationBackend
from szmod._evaluation.guards.side_effects import SideEffectGuard


class DistributedBackend(EvaluationBackend):
    """Every rank gathers all ranks' numbers and adds them in rank order, so all get equal bits."""

    def __init__(self, local: EvaluationBackend, group: dist.ProcessGroup, split: str) -> None:
        self.local, self.group, self.splits_data = local, group, split == "data"
        self.parser, self.counter = local.parser, local.counter

    def bind(self, request: Request) -> Callable[[], object]:
        return self.local.bind(request)

    def evaluate_probes(self, request: ProbeRequest, guard: SideEffectGuard) -> Evaluations:
        # All ranks would have to agree on repeating a sweep, so none may defer a check.
        synchronous = request._replace(synchronize=True)
        values, are_differences = self._run_on_all_ranks(
            lambda: self.local.evaluate_probes(synchronous, guard), request.variables.device
        )
        parts = self._gather(values)
        if self.splits_data:
            return Evaluations(self._average(parts), are_differences)
        bases = torch.stack([part[0] for part in parts]).cpu()
        for rank, part in enumerate(parts):
            if not torch.allclose(bases[rank], bases[0], rtol=0, atol=0, equal_nan=True):
                raise ValueError(
                    f"split='probes' needs the same losses on every rank, got {part[0].tolist()} "
                    f"on rank {rank} and {bases[0].tolist()} on rank 0; with different data on "
                    "each rank, use split='data'"
                )
            values[1 + rank :: len(parts)] = part[1 + rank :: len(parts)]
        return Evaluations(values, are_differences)

    def evaluate_value(self, request: ValueRequest, guard: SideEffectGuard) -> Values:
        losses, jacobian = self._run_on_all_ranks(
            lambda: self.local.evaluate_value(request, guard), request.variables.device
        )
        if not self.splits_data or jacobian is None:
            return losses, jacobian
        return self._average(self._gather(losses)), self._average(self._gather(jacobian))

    def _run_on_all_ranks[T: tuple[object, ...]](
        self, evaluate: Callable[[], T], device: torch.device
    ) -> T:
        """Raises on all ranks if `evaluate` fails on one, since the others would wait forever."""
        try:
            result = evaluate()
        except BaseException:
            self._gather(torch.tensor([-1, -1], device=device))
            raise
        last = [item for item in result if isinstance(item, Tensor)][-1]
        shape = list(last.shape)
        shapes = torch.stack(self._gather(torch.tensor(shape, device=device))).tolist()
        if [-1, -1] in shapes:
            raise RuntimeError(f"the closure failed on rank {shapes.index([-1, -1])}")
        if any(other != shape for other in shapes):
            raise ValueError(
                "all ranks must have the same parameters, directions and number of losses, "
                f"got results of shapes {shapes}"
            )
        return result

    def _gather(self, tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.group.size())]
        dist.all_gather(parts, tensor, group=self.group)
        return parts

    def _average(self, parts: list[Tensor]) -> Tensor:
        return sum(parts[1:], parts[0]) / len(parts)
