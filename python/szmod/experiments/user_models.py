"""Loads the classifier specified on the command line."""

import importlib
import inspect
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from szmod.experiments import training

Model = Callable[[Tensor], Any]


def load_model(name: str, device: str) -> Model:
    """Loads a `szmod train` file, or the model or factory `FILE.py:NAME` or `MODULE:NAME`."""
    is_safetensors = name.lower().endswith(".safetensors")
    model = (
        training.load_classifier(Path(name), device).model
        if is_safetensors
        else _import_model(name, device)
    )
    if not callable(model):
        raise TypeError(f"'{name}' must be a model or a model factory, got {type(model).__name__}")

    def compute_scores(images: Tensor) -> Any:
        with _wrap_user_errors(
            name, f"on a batch of shape {tuple(images.shape)}", print_traceback=not is_safetensors
        ):
            return model(images)

    return compute_scores


def _import_model(name: str, device: str) -> Any:
    source, _, attribute = name.rpartition(":")
    if not source or not attribute.isidentifier():
        raise ValueError(
            f"a model must be FILE.py:NAME, MODULE:NAME or a .safetensors file from `szmod train`, "
            f"got '{name}'"
        )
    is_file = source.lower().endswith(".py")
    if is_file and not Path(source).is_file():
        raise FileNotFoundError(f"file '{source}' does not exist")
    sys.path.insert(0, str(Path(source).parent if is_file else Path.cwd()))
    with _wrap_user_errors(source, "to load"):
        namespace = runpy.run_path(source) if is_file else vars(importlib.import_module(source))
    if attribute not in namespace:
        raise ValueError(f"'{source}' defines no '{attribute}'")
    with _wrap_user_errors(name, "to create a model"):
        model = (
            namespace[attribute]() if _is_factory(namespace[attribute]) else namespace[attribute]
        )
        return model.to(device).eval() if isinstance(model, nn.Module) else model


def _is_factory(candidate: Any) -> bool:
    if isinstance(candidate, nn.Module) or not callable(candidate):
        return False
    parameters = inspect.signature(candidate).parameters.values()
    needs_images = any(p.default is p.empty and p.kind is not p.VAR_KEYWORD for p in parameters)
    return inspect.isclass(candidate) or not needs_images


@contextmanager
def _wrap_user_errors(name: str, action: str, print_traceback: bool = True) -> Iterator[None]:
    """Prints the traceback of an error in user code, and raises a ValueError with `name`."""
    try:
        yield
    except (Exception, SystemExit) as error:  # a script's parser may exit on szmod's argv
        if print_traceback:
            traceback.print_exception(error)
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise ValueError(f"'{name}' failed {action}: {reason}") from error
