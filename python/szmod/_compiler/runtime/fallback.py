"""The vmap fallback: replays a tape for batches of probes, starting from its recorded values."""

import math

import torch
from torch import Tensor

from szmod._compiler.runtime.incremental_updates import ElementPerturbations, IncrementalUpdates
from szmod._compiler.runtime.replay import Replay
from szmod._compiler.tracing.aliases import make_flat_indices
from szmod._compiler.tracing.tape import Tape
from szmod._compiler.tracing.transfers import copy_to_device
from szmod._core.variables import get_memory_order


def compute_fallback_differences(
    tape: Tape, parameter_index: int, memory_indices: Tensor, values: Tensor, synchronize: bool
) -> Tensor:
    """Probes x M. Probe i sets the parameter's element `memory_indices[i]` to `values[i]`.

    Without `synchronize`, the result is NaN if a sum that it updates incrementally is not finite.
    """
    parameter = tape.values[parameter_index].detach()
    entries = tape.find_dependent_entries(parameter_index)
    # Probe 0 is x itself and begins each chunk, as a batch may round differently from one call.
    flat_indices = make_flat_indices(parameter).permute(get_memory_order(parameter))
    indices = flat_indices.take(torch.cat([memory_indices[:1], memory_indices]))
    perturbations = ElementPerturbations(indices, torch.cat([parameter.take(indices[:1]), values]))
    with torch.autocast(parameter.device.type, enabled=False):
        updates = IncrementalUpdates(tape, entries, parameter_index, perturbations, synchronize)
    replay, chunks = Replay(tape, entries, updates.builders), []
    for chunk in torch.arange(1, len(indices), device=indices.device).split(replay.chunk_size - 1):
        probes = torch.cat([chunk.new_zeros(1), chunk])
        losses = replay.evaluate_batch(*(updates.builders[i](probes) for i in replay.input_ids))
        chunks.append((losses - losses[0]).expand(len(probes), -1)[1:])
    differences = torch.cat(chunks)
    for value_id in replay.input_ids:
        if (is_valid := updates.unchecked_conditions.get(value_id)) is not None:
            differences.masked_fill_(~copy_to_device(is_valid, differences.device), math.nan)
    return differences
