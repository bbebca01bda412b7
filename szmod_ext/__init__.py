"""Loads szmod's native libraries and describes their ops to Python."""

from pkgutil import extend_path

# Python started in a checkout finds this directory first; the binaries are in the installed one.
__path__ = extend_path(__path__, __name__)

from szmod_ext._native import MAX_OBJECTIVES, RuleKind, Setting, read_losses, run_probe_loop
from szmod_ext.libraries import HEADERS, bind_library, bind_objective, get_ops
from szmod_ext.ops import ObjectiveOps, Ops, RunOp
from szmod_ext.rule_state import RuleState

__all__ = [
    "HEADERS",
    "MAX_OBJECTIVES",
    "ObjectiveOps",
    "Ops",
    "RuleKind",
    "RuleState",
    "RunOp",
    "Setting",
    "bind_library",
    "bind_objective",
    "get_ops",
    "read_losses",
    "run_probe_loop",
]
