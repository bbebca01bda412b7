"""Finds rounding inside the objective, and disables the rounding that is optional."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from szmod._core.arrays import EPS, iterate_tensors
from szmod._torch_compat import get_fp32_precision, set_fp32_precision

# The last two are cuDNN's, which are reduced by default.
_SWITCHES = [
    ("mkldnn", "matmul"), ("mkldnn", "conv"), ("mkldnn", "rnn"),
    ("cuda", "matmul"), ("cuda", "conv"), ("cuda", "rnn"),
]  # fmt: skip


class DtypeTracker(TorchFunctionMode):
    """Tracks the variables through one call, to find the coarsest dtype that they pass through.

    It also records the generators that are passed to torch's functions.
    """

    def __init__(self, roots: Sequence[Tensor]) -> None:
        super().__init__()
        self.eps = 0.0
        self.generators: list[torch.Generator] = []
        self._derived: Any = WeakIdKeyDictionary()
        for root in roots:
            self._derived[root] = True

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling():
            return result
        generator = kwargs.get("generator")
        if generator is not None and generator not in (*self.generators, torch.default_generator):
            self.generators.append(generator)
        if any(tensor in self._derived for tensor in iterate_tensors((args, [*kwargs.values()]))):
            for tensor in iterate_tensors(args[0] if result is None and args else result):
                if tensor.dtype in EPS:
                    self._derived[tensor] = True
                    self.eps = max(self.eps, EPS[tensor.dtype])
        return result


class ProbingMode:
    """No autograd, no cached casts of the weights, and float32 products in float32."""

    def __enter__(self) -> None:
        self._undo = _disable_reduced_products() if _has_reduced_products() else None
        self._grad, self._cache = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
        self._set_modes(False, False)

    def __exit__(self, *error: object) -> None:
        self._set_modes(self._grad, self._cache)
        if self._undo:
            self._undo.close()

    @contextmanager
    def suspend(self) -> Iterator[None]:
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    @staticmethod
    def _set_modes(grad: bool, cache: bool) -> None:
        torch.set_grad_enabled(grad)
        torch.set_autocast_cache_enabled(cache)
        torch.clear_autocast_cache()


def _get_switches() -> list[tuple[str, str]]:
    return _SWITCHES if torch.cuda.is_initialized() else _SWITCHES[:-2]


def _has_reduced_products() -> bool:
    return any(get_fp32_precision(*switch) in ("tf32", "bf16") for switch in _get_switches())


def _disable_reduced_products() -> ExitStack:
    undo, switches = ExitStack(), _get_switches()
    for switch in switches:
        undo.callback(set_fp32_precision, *switch, get_fp32_precision(*switch))
    # torch has older switches too, and raises on reading those that disagree with the newer ones.
    with suppress(RuntimeError):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    with suppress(RuntimeError):
        if torch.cuda.is_initialized():
            cudnn = torch.backends.cudnn
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
    for switch in switches:
        set_fp32_precision(*switch, "ieee")
    return undo
