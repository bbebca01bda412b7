"""Undoes what a call of the objective writes: modules' buffers, and its own sample."""

import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from szmod._core.arrays import Array, have_same_contents
from szmod._core.requests import Sample
from szmod._torch_compat import get_buffers, get_version

# Buffers of this many elements are copied until a call has been seen to leave them unchanged.
MIN_LARGE_SIZE = 2**16

_HOOK_WARNING = re.compile(r"Using `torch\.compile\(module\)` when there are global hooks")
_IGNORE_HOOK_WARNING = ("ignore", _HOOK_WARNING, UserWarning, None, 0)


class Snapshot:
    """An array's current contents, and the module slot that holds it if there is one."""

    def __init__(self, array: Array, module: nn.Module | None = None, name: str = "") -> None:
        self.array, self.module, self.name = array, module, name
        self.copy = array.detach().clone() if isinstance(array, Tensor) else array.copy()
        self.version = get_version(self.array)
        # Comparing contents waits for a GPU, so there the version and earlier calls stand for it.
        self.compares_contents = not isinstance(array, Tensor) or array.is_cpu
        self.was_written_before = False

    def _get_current(self) -> Any:
        return self.array if self.module is None else get_buffers(self.module)[self.name]

    def _was_replaced(self) -> bool:
        # A buffer that was replaced by one of another shape is a cache that grew.
        current = self._get_current()
        return current is not self.array and getattr(current, "shape", None) == self.copy.shape

    def has_new_version(self) -> bool:
        """Fast, but it misses kernels that write without incrementing the version."""
        return get_version(self.array) != self.version or self._was_replaced()

    def has_changed(self) -> bool:
        if not self.compares_contents:
            return self.was_written_before or self.has_new_version()
        return self._was_replaced() or not have_same_contents(self.array, self.copy)

    def restore(self) -> None:
        if self.module is not None and self._was_replaced():
            get_buffers(self.module)[self.name] = self.array
        if isinstance(self.array, Tensor):
            if self.array.shape != self.copy.shape:
                self.array.resize_(self.copy.shape)
            self.array.detach().copy_(self.copy)  # type: ignore[arg-type]
        else:
            self.array[...] = self.copy
        self.version = get_version(self.array)

    def take_new_snapshot(self) -> "Snapshot":
        return Snapshot(self._get_current(), self.module, self.name)


def _iterate_arrays(sample: object) -> Iterator[Array]:
    if isinstance(sample, Tensor):
        if _is_plain(sample):
            yield sample
    elif isinstance(sample, np.ndarray):
        yield sample
    elif isinstance(sample, tuple | list | Mapping):
        for item in sample.values() if isinstance(sample, Mapping) else sample:
            yield from _iterate_arrays(item)


def _is_plain(tensor: Tensor) -> bool:
    is_special = nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_nested
    return not is_special and tensor.layout == torch.strided


def _call_with_forward_hook[T](
    call: Callable[[], T], hook: Callable[[nn.Module, object], None]
) -> T:
    """torch warns that compiled modules run global hooks twice, which is harmless for this one."""
    # warnings.catch_warnings would make the objective's own warnings repeat at every step.
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_HOOK_WARNING)
    handle = nn.modules.module.register_module_forward_pre_hook(hook)
    try:
        return call()
    finally:
        handle.remove()
        if _IGNORE_HOOK_WARNING in filters:
            filters.remove(_IGNORE_HOOK_WARNING)


class BufferGuard:
    def __init__(self) -> None:
        # For each buffer: its module's training flag, and whether a call then wrote to it.
        self._history: Any = WeakIdKeyDictionary()
        self._unchanged: list[Snapshot] = []
        self._written: list[Snapshot] = []
        self._results: list[Snapshot] = []

    @property
    def is_active(self) -> bool:
        return self.has_writes or any(snapshot.module is not None for snapshot in self._unchanged)

    @property
    def has_writes(self) -> bool:
        return bool(self._written)

    def observe[T](self, call: Callable[[], T], sample: Sample) -> T:
        """Make the base call, and detect what it writes."""
        self._unchanged = list(map(Snapshot, _iterate_arrays(sample))) if sample else []
        visited: set[int] = set()
        thread_id = threading.get_ident()

        def before_forward(module: nn.Module, inputs: object) -> None:
            # Compiled code would trace this hook; its modules are found through their parent.
            if torch.compiler.is_compiling() or id(module) in visited:
                return
            if threading.get_ident() == thread_id:
                self._take_snapshots(module, visited)

        result = _call_with_forward_hook(call, before_forward)
        snapshots, self._unchanged = self._unchanged, []
        for snapshot in snapshots:
            is_written = snapshot.has_changed()
            (self._written if is_written else self._unchanged).append(snapshot)
            if snapshot.module is not None:
                self._history[snapshot.array] = snapshot.module.training, is_written
        self._results = [s.take_new_snapshot() for s in self._written if s.module is not None]
        return result

    def _take_snapshots(self, root: nn.Module, visited: set[int]) -> None:
        for module in root.modules():
            if id(module) in visited:
                continue
            visited.add(id(module))
            for name, buffer in get_buffers(module).items():
                if buffer is None or not _is_plain(buffer):
                    continue
                training, was_written = self._history.get(buffer, (None, False))
                is_known = training == module.training
                if was_written or not is_known or buffer.numel() < MIN_LARGE_SIZE:
                    self._unchanged.append(snapshot := Snapshot(buffer, module, name))
                    snapshot.compares_contents |= not is_known
                    snapshot.was_written_before = was_written

    def reset(self) -> None:
        for snapshot in self._written:
            snapshot.restore()
        # An observer of extremes may be changed by a probe, though not by the base call.
        for snapshot in self._unchanged:
            if snapshot.has_new_version():
                snapshot.restore()

    def end(self) -> None:
        for snapshot in (*self._written, *filter(Snapshot.has_changed, self._unchanged)):
            snapshot.restore()
        self._written, self._unchanged = [], []

    def finish(self, success: bool) -> None:
        """Leave the buffers as the latest base call did, or as they were."""
        for snapshot in self._results if success else ():
            snapshot.restore()
        self._results = []
