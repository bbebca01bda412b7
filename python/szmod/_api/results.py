"""What runs return. Arrays are tensors if the input was, and else NumPy arrays."""

import csv
import math
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, Self

import torch

from szmod._core.files import write_atomically
from szmod._core.serialization import deserialize_state, serialize_state
from szmod._core.status import Backend, Status
from szmod._core.validation import check_path
from szmod._runtime.storage import check_writable_path, read_file, write_file

type PathName = str | PathLike[str]


class StoredResult:
    def save(self, path: PathName) -> None:
        """Write this result to a file, atomically.

        Args:
            path: The file, which is replaced if it exists.

        Raises:
            ValueError: Its directory does not exist.
        """
        fields = {k: vars(v) if isinstance(v, History) else v for k, v in vars(self).items()}
        kind = f"szmod {type(self).__name__}"
        write_file(check_writable_path("path", path), kind, {"fields": serialize_state(fields)})

    @classmethod
    def load(cls, path: PathName) -> Self:
        """Read what `save` wrote, in this or an earlier release. It runs no code from the file.

        Args:
            path: The file.

        Returns:
            The result, with its tensors on the CPU.

        Raises:
            ValueError: The file is damaged, or holds something else.
        """
        file, kind = check_path("path", path), f"szmod {cls.__name__}"
        stored = read_file(file, kind, lambda reason: ValueError(f"'{path}' {reason}"))
        fields = deserialize_state(stored["fields"])
        fields["status"] = Status(fields["status"])
        fields["backend"] = fields.get("backend") and Backend(fields["backend"])
        if isinstance(fields["history"], dict):
            fields["history"] = History(**fields["history"])
        return cls(**fields)


@dataclass(frozen=True)
class History:
    """One record for each step, thinned evenly if all runs together take over a million.

    `fun` holds the losses before a step, on its last batch, and `weights` the weights after it.
    """

    step: Any
    fun: Any
    weights: Any

    def __len__(self) -> int:
        return len(self.step)


@dataclass(frozen=True)
class Result(StoredResult):
    """What `minimize` returns. With `runs=R`, arrays but `history.step` have a leading axis of R.

    Attributes:
        x: The final point.
        fun: The objectives at `x`, on all the data. In a callback or an exception, the latest
            recorded losses.
        weights: The simplex weights on the objectives.
        nfev: The evaluations of all runs together.
        nit: The steps.
        success: Whether the run ended as it was asked to.
        message: Why it ended, for people to read.
        seed: Repeats the run.
        history: The arrays `step`, `fun` (before each step) and `weights` (after it); None in a
            callback.
        failures: The evaluations that gave NaN or infinity. Only runs without `lr` tolerate them.
        status: Why it ended, as a `Status`.
        backend: How it was evaluated, as a `Backend`; None in a file of version 1.
        smoothing: How far a probe moves each variable at `x`. None in a callback, an exception or
            a file of version 1, and if the call placed no probe.

    Example:
        >>> import szmod
        >>> result = szmod.minimize(lambda x: (x**2).sum(), [1.0, 2.0], lr=0.25, steps=3)
        >>> result.x.round(3), result.nit, result.history.fun.shape
        (array([0.125, 0.25 ]), 3, (3, 1))
    """

    x: Any
    fun: Any
    weights: Any
    nfev: int
    nit: int
    success: bool
    message: str
    seed: int
    history: History | None = field(default=None, repr=False)
    failures: int = 0
    status: Status = Status.RUNNING
    backend: Backend | None = None
    smoothing: Any = field(default=None, repr=False)

    def to_csv(self, path: PathName) -> None:
        """Write a row for each run: its objectives f, weights w and variables x.

        Args:
            path: The file, which is replaced if it exists.

        Raises:
            ValueError: Its directory does not exist.
        """
        runs = math.prod(self.fun.shape[:-1])
        _write_csv(path, runs, {"f": self.fun, "w": self.weights, "x": self.x})


@dataclass(frozen=True)
class Front(StoredResult):
    """Feasible points that do not dominate each other, in the order of their first objective.

    Attributes:
        X: The points, with a leading axis.
        F: A row of objectives for each, as its evaluation gave them.
        G: A row of constraints for each.
        nfev: The evaluations.
        failures: The evaluations that gave NaN or infinity.
        success: Whether the search ended with a feasible point.
        message: Why it ended, for people to read.
        seed: Repeats the search.
        history: Pairs of a count of evaluations, and the objectives of the front known by then.
        status: Why it ended, as a `Status`.
        backend: How it was evaluated, as a `Backend`; None in a file of version 1.
        smoothing: How far a probe moves each variable from its lower bound; None in a file of
            version 1.

    Example:
        >>> import szmod
        >>> fn = lambda x: (x[0], 1 - x[0])
        >>> front = szmod.pareto_front(fn, bounds=([0.0], [1.0]), max_evals=300, n_points=2, seed=0)
        >>> front.F.round(2)
        array([[0., 1.],
               [1., 0.]])
    """

    X: Any
    F: Any
    G: Any
    nfev: int
    failures: int
    success: bool
    message: str
    seed: int
    history: list[tuple[int, Any]] = field(repr=False)
    status: Status = Status.RUNNING
    backend: Backend | None = None
    smoothing: Any = field(default=None, repr=False)

    def to_csv(self, path: PathName) -> None:
        """Write a row for each point: its objectives f, constraints g and variables x.

        Args:
            path: The file, which is replaced if it exists.

        Raises:
            ValueError: Its directory does not exist.
        """
        _write_csv(path, len(self.X), {"f": self.F, "g": self.G, "x": self.X})


def _write_csv(path: PathName, rows: int, groups: dict[str, Any]) -> None:
    header, tables = [], []
    for letter, array in groups.items():
        table = torch.as_tensor(array).to("cpu", torch.float64)
        table = table.reshape(rows, table.numel() // rows if rows else math.prod(table.shape[1:]))
        header += [f"{letter}{i}" for i in range(table.shape[1])]
        tables.append(table)
    target = check_writable_path("path", path)
    with write_atomically(target) as temporary, temporary.open("w", newline="") as file:
        csv.writer(file).writerow(header)
        csv.writer(file).writerows(row.tolist() for row in torch.cat(tables, dim=1))
