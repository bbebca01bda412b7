"""A file that holds a run's settings and progress."""

import hashlib
import secrets
import time
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from szmod._core.validation import check_integer
from szmod._runtime.storage import check_writable_path, read_file, write_file

FORMAT = "szmod checkpoint"

# Saving waits this long, and long enough to take at most a twentieth of the time.
MIN_SECONDS_BETWEEN_SAVES = 1.0


class Checkpoint:
    def __init__(self, path: Any) -> None:
        self.path = check_writable_path("checkpoint", path)
        self.stored = read_file(self.path, FORMAT, self._make_error) if self.path.exists() else None
        self._settings: dict[str, str] = {}
        self._next_save_time = 0.0

    def _make_error(self, reason: str) -> ValueError:
        return ValueError(
            f"checkpoint '{self.path}' {reason}. It is left unchanged; to restart, delete it "
            "or name another file"
        )

    def resume(self, settings: dict[str, object]) -> dict[str, Any] | None:
        """The stored contents, if there are any; they must have been made with these settings."""
        self._settings = {name: _summarize(value) for name, value in settings.items()}
        stored, self.stored = self.stored, None
        for name, summary in self._settings.items():
            if stored and (actual := stored["settings"].get(name)) != summary:
                raise self._make_error(
                    f"was made with {name}={actual}, but this call has {summary}"
                )
        return stored

    def is_due(self) -> bool:
        return time.monotonic() >= self._next_save_time

    def save(self, contents: dict[str, Any]) -> None:
        start_time = time.monotonic()
        write_file(self.path, FORMAT, {"settings": self._settings} | contents)
        now = time.monotonic()
        self._next_save_time = now + max(MIN_SECONDS_BETWEEN_SAVES, 20 * (now - start_time))


def open_checkpoint(path: Any, seed: Any) -> tuple[Checkpoint | None, int]:
    """The checkpoint, if there is one, and the seed: the argument, the stored one or a new one."""
    checkpoint = None if path is None else Checkpoint(path)
    if seed is None:
        stored = checkpoint and checkpoint.stored
        seed = int(stored["settings"]["seed"]) if stored else secrets.randbits(63)
    return checkpoint, check_integer("seed", seed, 0)


def _summarize(value: object) -> str:
    """Equal for equal settings in any process. Functions cannot be compared, so all are equal."""
    if isinstance(value, Tensor):
        raw = value.cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
        return f"<{tuple(value.shape)} {value.dtype} {hashlib.sha256(raw.data).hexdigest()[:12]}>"
    if isinstance(value, np.ndarray):
        content = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
        return f"<{value.shape} {value.dtype} {hashlib.sha256(content).hexdigest()[:12]}>"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_summarize, value))})"
    if is_dataclass(value):
        parts = (f"{f.name}={_summarize(getattr(value, f.name))}" for f in fields(value))
        return f"{type(value).__name__}({', '.join(parts)})"
    return "<function>" if callable(value) else repr(value)
