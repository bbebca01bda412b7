"""Locates the user's line of code, for error messages and `explain()`."""

import traceback
from pathlib import Path

import torch

_LIBRARY_DIRECTORIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/")


def find_user_line() -> str:
    """The innermost line on the call stack outside torch and szmod."""
    for frame, line_number in traceback.walk_stack(None):
        if not (file := frame.f_code.co_filename).startswith(_LIBRARY_DIRECTORIES):
            text = traceback.FrameSummary(file, line_number, "").line
            return f"{file}:{line_number}" + (f": {text}" if text else "")
    return "an unknown line"
