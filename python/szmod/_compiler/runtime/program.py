"""The plan and library for one tape signature, which evaluate the probes of any such tape."""

import itertools
import json
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from szmod._compiler.codegen.plan import Plan, Route
from szmod._compiler.runtime import build
from szmod._compiler.runtime.disk_cache import compute_cache_key, get_or_build_file
from szmod._compiler.runtime.fallback import compute_fallback_differences
from szmod._compiler.tracing.index_tables import build_inverse_table, find_fanouts, is_within_fanout
from szmod._compiler.tracing.tape import Tape
from szmod._compiler.tracing.transfers import copy_to_device
from szmod_ext import ObjectiveOps

type Fanouts = tuple[tuple[int, int], ...]  # (value ID, fanout) pairs


class Program:
    """`plan` and `ops` are those for the fanouts of the latest tape whose indices were read."""

    def __init__(self, tape: Tape) -> None:
        """`tape` must have source lines."""
        self.device, self.is_fused = tape.values[0].device, tape.has_batch
        self._parameter_sizes = [tensor.numel() for tensor in tape.values[: tape.parameter_count]]
        self._entry_descriptions = [
            f"{entry.name} at {line}"
            for entry, line in zip(tape.entries, tape.source_lines, strict=True)
        ]
        self._plans: dict[Fanouts, Plan] = {}
        self._libraries: dict[Fanouts, ObjectiveOps] = {}
        self._select_plan(tape)

    @property
    def plan(self) -> Plan:
        return self._plans[self._fanouts]

    @property
    def ops(self) -> ObjectiveOps:
        if self._fanouts not in self._libraries:
            op_names = ["run" if self.is_fused else "sweep"]
            library = build.load_objective(self.plan.source, op_names, self.device)
            self._libraries[self._fanouts] = library
        return self._libraries[self._fanouts]

    def _select_plan(self, tape: Tape) -> None:
        fanouts = tuple(find_fanouts(tape).items())
        if fanouts not in self._plans:
            device_type = build.select_toolchain(self.device).device_type
            name = f"{compute_cache_key(tape.get_signature(), fanouts, device_type)}.json"
            path = get_or_build_file(name, partial(_write_plan, tape, fanouts, device_type))
            routes, *other_fields = json.loads(path.read_text())
            self._plans[fanouts] = Plan([Route(*route) for route in routes], *other_fields)
        self._fanouts: Fanouts = fanouts

    def pack_constants(self, tape: Tape) -> Tensor | None:
        """Selects the plan for `tape`, and returns the constants that `ops` takes. It synchronizes.

        Returns None if the plan has no generated code, or an integer is too large for its dtype.
        """
        self._select_plan(tape)
        if not self.plan.source:
            return None
        constants, conditions = self._pack_unchecked(tape)
        return constants if all(conditions) else None

    def _pack_unchecked(self, tape: Tape) -> tuple[Tensor, list[Tensor]]:
        """One padded tensor, and 0-d booleans that are all true if its integers are exact."""
        packed, conditions = tape.values[0].new_zeros(self.plan.constants_size), []
        max_integer = int(2 / torch.finfo(packed.dtype).eps)
        for source, shape, strides, offset in self.plan.constants:
            if isinstance(source, int):
                constant = tape.values[source].detach()
            elif source == "scalars":
                scalars = [scalar for _, scalar in tape.scalars]
                constant = torch.tensor(scalars, dtype=torch.float64, device="cpu")
            else:
                constant = build_inverse_table(tape.values[source[1]], shape)
            constant = copy_to_device(constant, self.device)
            if constant.dtype in (torch.int32, torch.int64):
                conditions.append(constant.long().abs().max() <= max_integer)
            packed.as_strided(shape, strides, offset).copy_(constant)
        return packed, conditions

    def _pack_without_synchronizing(self, tape: Tape) -> tuple[Tensor | None, list[Tensor]]:
        """The constants are valid only if all the returned 0-d booleans are true."""
        conditions = []
        if self.device.type == "cpu":
            self._select_plan(tape)
        elif self.plan.source:
            # Reading the fanouts would synchronize, so the device verifies the previous ones.
            conditions = [
                copy_to_device(is_within_fanout(tape.values[value_id], fanout), self.device)
                for value_id, fanout in self._fanouts
            ]
        if not self.plan.source:
            return None, []
        constants, exactness_conditions = self._pack_unchecked(tape)
        return constants, conditions + exactness_conditions

    def compute_differences(
        self,
        tape: Tape,
        flat_tensors: Sequence[Tensor],
        stencil: Tensor,
        indices: Tensor | None,
        host_indices: Tensor | None,
        synchronize: bool,
    ) -> Tensor:
        """Columns x sides x M, on the variables' device: each probe's losses minus those at x.

        Args:
            tape: The call at x.
            flat_tensors: Each parameter's variables, in memory order.
            stencil: A column for each probed coordinate: its value at x, then on each side.
            indices: The ascending flat coordinates of the columns, or None for all coordinates.
            host_indices: `indices` on the CPU.
            synchronize: If false, the host never waits for the device. Differences that need a
                decision on the host are then NaN or infinite; call again with True for those.
        """
        perturbed_values, conditions = stencil[1:], list[Tensor]()
        if synchronize:
            constants = self.pack_constants(tape)
        else:
            constants, conditions = self._pack_without_synchronizing(tape)
        routes = self.plan.routes
        if constants is None:
            differences = stencil.new_empty(stencil.shape[1], len(stencil) - 1, _count_losses(tape))
        else:
            differences = self._run_sweep(tape, flat_tensors, constants, perturbed_values, indices)
            if conditions:
                differences.masked_fill_(~torch.stack(conditions).all(), math.nan)
            is_generated = all(route.is_generated for route in routes)
            if is_generated and (not synchronize or differences.sum().isfinite()):
                return differences
        offsets = [0, *itertools.accumulate(self._parameter_sizes)]
        if indices is None:
            indices, boundaries = torch.arange(offsets[-1], device=self.device), offsets
        else:
            assert host_indices is not None
            boundaries = torch.searchsorted(host_indices, host_indices.new_tensor(offsets)).tolist()
        for parameter_index, (start, end) in enumerate(itertools.pairwise(boundaries)):
            columns: slice | Tensor = slice(start, end)
            if routes[parameter_index].is_generated and constants is not None:
                if not synchronize:
                    continue
                # An infinite term makes an updated sum NaN, even if the losses are finite.
                is_finite = differences[columns].isfinite().flatten(1).all(1)
                columns = start + (~is_finite).nonzero()[:, 0]
            memory_indices = indices[columns] - offsets[parameter_index]
            if len(memory_indices):
                dtype = flat_tensors[parameter_index].dtype
                for side, values in enumerate(perturbed_values[:, columns].to(dtype)):
                    differences[columns, side] = compute_fallback_differences(
                        tape, parameter_index, memory_indices, values, synchronize
                    ).to(differences.dtype)
        return differences

    def _run_sweep(
        self,
        tape: Tape,
        flat_tensors: Sequence[Tensor],
        constants: Tensor,
        perturbed_values: Tensor,
        indices: Tensor | None,
    ) -> Tensor:
        x, loss_count = torch.cat(list(flat_tensors)), _count_losses(tape)
        perturbed, side_count = perturbed_values.to(x.dtype), len(perturbed_values)
        if indices is not None:
            perturbed = x.repeat(side_count, 1).index_copy_(1, indices, perturbed)
        deltas = x.new_zeros(side_count, loss_count, len(x))
        self.ops.sweep(x[None], [constants], None, x.new_empty(1, loss_count), perturbed, deltas)
        return (deltas if indices is None else deltas[..., indices]).permute(2, 0, 1)

    def explain(self, parameter_names: Sequence[str]) -> str:
        lines, routes = [], self.plan.routes
        for name, size, route in zip(parameter_names, self._parameter_sizes, routes, strict=True):
            if route.is_generated:
                summary = (
                    f"generated code{' in the fused loop' * self.is_fused}, about "
                    f"{route.cost:,.0f} operations per probe ({self.plan.call_cost:,.0f} per call)"
                )
            else:
                summary = f"batched torch ops (vmap fallback), because {route.reason}"
            lines.append(f"{name}, {size:,} variables: {summary}")
            if route.dense_entry_index is not None:
                description = self._entry_descriptions[route.dense_entry_index]
                lines.append(f"  the delta becomes dense in {description}")
            elif route.is_generated:
                lines.append("  the delta stays sparse")
        return "\n".join(lines)


def _write_plan(tape: Tape, fanouts: Fanouts, device_type: str, path: Path) -> None:
    # Imported here, so that a cached program loads neither the planner nor the code generators.
    from szmod._compiler.codegen.planner import make_plan

    path.write_text(json.dumps(make_plan(tape, dict(fanouts), device_type)))


def _count_losses(tape: Tape) -> int:
    return sum(tape.values[value_id].numel() for value_id in tape.output_ids)
