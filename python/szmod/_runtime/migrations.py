"""Converts the contents of files that earlier releases wrote to the current format."""

from typing import Any

from torch import Tensor

from szmod._core.status import Status

_RENAMED_KEYS = {
    "solver": "local_search", "slopes": "basis", "curvature": "lbfgs", "centre": "center",
    "first_values": "initial_values", "levels": "reference_point", "stalls": "stall_count",
    "solves": "solve_count", "rates": "rewards", "idle": "evaluations_since_selected",
    "spent": "completed_evaluations", "delays": "delay_factors",
    "answered": "is_completed", "split": "objective_count",
}  # fmt: skip

# Version 1 had only a message. The first text that it contains decides.
_STATUSES = {
    "no feasible point": Status.INFEASIBLE, "callback": Status.CALLBACK,
    "max_evals=": Status.MAX_EVALS, "finished after": Status.MAX_EVALS, "took ": Status.MAX_STEPS,
    "reached a": Status.CONVERGED, "bounds fix": Status.CONVERGED,
    "without limit": Status.UNBOUNDED, "give NaN": Status.NON_FINITE, " after ": Status.ERROR,
    "": Status.RUNNING,
}  # fmt: skip


def migrate_from_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    if fields := stored.get("fields"):
        if isinstance(fields["history"], dict):
            fields["history"] = fields["history"]["History"]
        fields["status"] = _infer_status(fields["message"])
    elif "journal" in (progress := stored["progress"]):
        base = _convert_search_state(progress["base"])
        snapshot = base and {
            "search": base["search"] | {"round_count": base["rounds"]},
            "counter": {
                "count": base["nfev"],
                "failure_count": base["failures"],
                "objective_count": base["objectives"],
                "constraint_count": base["constraints"],
            },
        }
        entries = [
            entry
            | {"checksum": entry["points"], "points": entry["batch"], "are_differences": False}
            for entry in _convert_search_state(progress["journal"])
        ]
        stored["progress"] = {"snapshot": snapshot, "entries": entries}
    elif stepwise := progress.get("stepwise"):
        stored["random_sources"] = tuple(dict.fromkeys(sum(stepwise["random_sources"], ())))
    return stored


def _infer_status(message: str) -> str:
    return next(status.value for text, status in _STATUSES.items() if text in message)


def _convert_search_state(value: Any) -> Any:
    if isinstance(value, Tensor):
        return {"numpy": value}
    if isinstance(value, list):
        return list(map(_convert_search_state, value))
    if not isinstance(value, dict):
        return value
    state = {_RENAMED_KEYS.get(k, k): _convert_search_state(item) for k, item in value.items()}
    if "message" in state:
        state["status"] = _infer_status(state["message"])
    if "plateau" in state:
        scales = {"typical": {0: 1}, "rms": {0: 1}, "hidden_eps": 0, "plateau": state["plateau"]}
        state["step_sizes"] = {"scales": scales, "central": state["central"]}
    return state
