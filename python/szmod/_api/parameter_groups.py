"""Selects the variables from an optimizer's parameter groups."""

import itertools
from typing import Any

import torch
from torch import Tensor

from szmod._core.arrays import check_dense
from szmod._core.bounds import Bounds, is_pair, parse_bounds
from szmod._core.validation import check_argument, check_number, format_value
from szmod._core.variables import ParameterSpec, Variables, get_memory_order, get_memory_span
from szmod._solvers.step import StepState
from szmod._torch_compat import get_version

Group = dict[str, Any]

# Options of torch's optimizers that would otherwise be ignored silently.
UNSUPPORTED = ("momentum", "weight_decay", "nesterov", "maximize", "amsgrad")


def check_group(group: Group) -> Group:
    """A group whose options are valid, and plain enough for `torch.load(weights_only=True)`."""
    rate = check_number("lr", group["lr"])
    # As in torch's optimizers, a tensor is kept, since its owner may change it in place.
    checked = group | {"lr": group["lr"] if isinstance(group["lr"], Tensor) else rate}
    if group["smoothing"] is not None:
        checked["smoothing"] = check_number("smoothing", group["smoothing"], positive=True)
    if group["bounds"] is not None:
        checked["bounds"] = tuple(parse_bounds(group["bounds"]))
    checked["betas"] = check_betas(group["betas"])
    for name in UNSUPPORTED:
        if group.get(name):
            raise ValueError(f"SZMOD has no option {name}, got {name}={format_value(group[name])}")
    return checked


def check_betas(betas: Any) -> tuple[float, float]:
    check_argument(is_pair(betas), "betas must be a pair of numbers", betas)
    first, second = (check_number(f"betas[{i}]", betas[i], below=1) for i in (0, 1))
    return first, second


def get_layout(groups: list[Group]) -> list[object]:
    """Differs whenever the variables must be selected again."""
    options = [
        (group["smoothing"], _get_bounds_stamp(group["bounds"]), len(group["params"]))
        for group in groups
    ]
    tensors = (
        (id(t), t.data_ptr(), t.requires_grad, t.dtype, t.shape, t.stride())
        if t.layout is torch.strided
        else id(t)
        for group in groups
        for t in group["params"]
    )
    return [options, torch.is_inference_mode_enabled(), *tensors]


def _get_bounds_stamp(bounds: Any) -> object:
    if isinstance(bounds, tuple | list):
        return [_get_bounds_stamp(bound) for bound in bounds]
    if bounds is None or isinstance(bounds, float | int):
        return bounds
    # Holding the array keeps another from getting its id. Only equal ids reach it in a comparison.
    return id(bounds), get_version(bounds), bounds


def select_variables(groups: list[Group]) -> tuple[Variables, list[int]]:
    """The tensors to train, each once, and the index of each one's group."""
    tensors = [tensor for group in groups for tensor in group["params"]]
    # Plain tensors need no requires_grad, unless it is in use to tell frozen ones.
    uses_requires_grad = any(tensor.requires_grad for tensor in tensors)
    keys = itertools.count()
    # By where a tensor's memory begins and ends, and how much of that it uses.
    selected: dict[tuple[int, int, int], tuple[ParameterSpec, int]] = {}
    for group_index, group in enumerate(groups):
        checked = check_group(group)
        bounds = Bounds(*checked["bounds"] or ())
        for position, (tensor, key) in enumerate(zip(group["params"], keys, strict=False)):
            may_be_frozen = uses_requires_grad or isinstance(tensor, torch.nn.Parameter)
            if (may_be_frozen and not tensor.requires_grad) or tensor.numel() == 0:
                continue
            name = group["param_names"][position] if "param_names" in group else f"params[{key}]"
            parameter = ParameterSpec(tensor, name, key, bounds, checked["smoothing"])
            check_dense(name, tensor)
            selected.setdefault((*get_memory_span(tensor), tensor.nbytes), (parameter, group_index))
    if not selected:
        raise ValueError("params has nothing to train: all are empty or have requires_grad=False")
    # Non-dense tensors may interleave without sharing anything.
    dense = sorted(extent for extent in selected if extent[1] - extent[0] == extent[2])
    for first, second in itertools.pairwise(dense):
        if second[0] < first[1]:
            names = f"{selected[first][0].name} and {selected[second][0].name}"
            raise ValueError(f"{names} overlap in memory; pass only the tensor that holds both")
    parameters, group_indices = zip(*selected.values(), strict=True)
    return Variables(parameters), list(group_indices)


def reorder_state(state: StepState, variables: Variables, orders: dict[int, list[int]]) -> None:
    """Permutes the state of tensors whose axes have left their `orders`, as for channels_last."""
    for tensor, _, key, *_ in variables.parameters:
        order = get_memory_order(tensor)
        before, orders[key] = orders.get(key, order), order
        for stored in (state.moments, state.filtered) if before != order else ():
            if key in stored:
                shaped = stored[key].unflatten(1, [tensor.shape[axis] for axis in before])
                permuted = shaped.permute(0, *(1 + before.index(axis) for axis in order))
                stored[key] = permuted.flatten(1).contiguous()
