"""Keeps a copy of the variables, to undo perturbations and a closure's own writes."""

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from szmod._core.arrays import have_same_contents
from szmod._core.variables import Variables
from szmod._torch_compat import copy_tensors, get_version


class VariableGuard:
    def __init__(self) -> None:
        self.origin: list[Tensor] = []
        self.has_writes = False
        self._variables: Variables | None = None
        self._is_observing = False

    def save(self, variables: Variables) -> None:
        if variables is not self._variables:
            self.origin = []  # frees the old copy first
            self.origin = [torch.empty_like(flat) for flat in variables.tensors]
            self._variables = variables
        if not self._is_observing:
            copy_tensors(self.origin, variables.tensors)

    def restore(self) -> None:
        assert self._variables is not None
        copy_tensors(self._variables.tensors, self.origin)
        self._variables.copy_to_parameters()

    def begin(self, variables: Variables, compares_contents: bool) -> None:
        """Begin a sweep of a closure, which can write to the parameters.

        Comparing contents also detects writes through `.data`, but takes a pass over them.
        """
        self.save(variables)
        self._is_observing, self._compares_contents = True, compares_contents
        self._addresses = [tensor.data_ptr() for tensor in variables.parameter_tensors]
        self._versions = list(map(get_version, variables.parameter_tensors))

    def undo_writes(self) -> None:
        """Those of the base call. Its result must have been copied, as it may be a view."""
        if not self._is_observing or (variables := self._variables) is None:
            return
        for parameter, address in zip(variables.parameters, self._addresses, strict=True):
            if parameter.tensor.data_ptr() != address:
                raise RuntimeError(
                    f"the closure replaced the data of {parameter.name}, which hides the probes "
                    "from it; change parameters outside the closure"
                )
        self.has_writes |= list(map(get_version, variables.parameter_tensors)) != self._versions
        if self._compares_contents and not self.has_writes:
            variables.copy_from_parameters()
            self.has_writes = not all(map(have_same_contents, variables.tensors, self.origin))
        if self.has_writes:
            self.restore()

    def end(self, success: bool) -> None:
        if self._is_observing and self._variables is not None:
            self._is_observing = False
            if self.has_writes or not success:
                self.restore()
            increment_version(self._variables.parameter_tensors)
