"""Minimize several conflicting objectives from function values alone."""

import importlib
from typing import TYPE_CHECKING, Any

from szmod import metrics, problems, schedules
from szmod._api.jacobian import jacobian
from szmod._api.minimize import minimize
from szmod._api.optimizer import SZMOD
from szmod._api.pareto_front import pareto_front
from szmod._api.results import Front, Result
from szmod._compiler.errors import CompileError
from szmod._core.directions import Autograd, Coordinates, Random
from szmod._core.simplex import min_norm, project_simplex
from szmod._core.status import Backend, Status
from szmod._core.validation import NonFiniteError
from szmod._core.weighting import MGDA, Balanced, MoCo, MoDo, Static

if TYPE_CHECKING:
    from szmod._api.ask_tell import AskTell
    from szmod._compiler.compiled import compile
    from szmod._compiler.cpp_objective import CppObjective

__all__ = [
    "MGDA", "SZMOD", "AskTell", "Autograd", "Backend", "Balanced", "CompileError", "Coordinates",
    "CppObjective", "Front", "MoCo", "MoDo", "NonFiniteError", "Random", "Result", "Static",
    "Status", "compile", "jacobian", "metrics", "min_norm", "minimize", "pareto_front", "problems",
    "project_simplex", "schedules",
]  # fmt: skip

# These need extras, or take long to import, so they are imported at their first use.
_LAZY_MODULES = ("plot", "robustness")
_LAZY_NAMES = {
    "AskTell": "_api.ask_tell", "CppObjective": "_compiler.cpp_objective",
    "compile": "_compiler.compiled",
}  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"szmod.{name}")
    if name in _LAZY_NAMES:
        return getattr(importlib.import_module(f"szmod.{_LAZY_NAMES[name]}"), name)
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("szmod")
    raise AttributeError(f"module 'szmod' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_LAZY_MODULES]
