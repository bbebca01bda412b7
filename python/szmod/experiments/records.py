"""A command's output directory: tables, settings, and cached job results to resume from."""

import csv
import hashlib
import json
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from szmod._core.files import write_atomically

FORMAT_VERSION = 1

Row = dict[str, Any]


class ResultStore:
    def __init__(self, directory: Path, settings: Row) -> None:
        self.directory, self._settings = directory, settings
        prepare_output_directory(directory)

    def run_jobs(
        self, run_job: Callable[..., list[Row]], jobs: Sequence[Row], input_hash: str = ""
    ) -> list[Row]:
        """Returns the rows of `run_job(**job)` for all jobs, each merged with its job's entries.

        Results are cached by the settings, `input_hash` and the job.
        """
        rows = []
        for job in tqdm(jobs, self.directory.name, unit="run", disable=None):
            key = json.dumps([FORMAT_VERSION, self._settings, input_hash, job], sort_keys=True)
            path = (
                self.directory
                / "finished"
                / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
            )
            try:
                results = json.loads(path.read_bytes())
            except (FileNotFoundError, ValueError):  # a truncated file is invalid JSON
                results = run_job(**job)
                path.parent.mkdir(exist_ok=True)
                _write_text(path, json.dumps(results))
            rows += [job | result for result in results]
        return rows

    def write_settings(self) -> None:
        versions = {"version": FORMAT_VERSION, "torch": torch.__version__}
        text = json.dumps(versions | self._settings, indent=2)
        _write_text(self.directory / "settings.json", text + "\n")

    def write_csv(self, name: str, rows: Sequence[Row]) -> None:
        with (
            write_atomically(self.directory / f"{name}.csv") as temporary,
            # User file names need not be valid UTF-8.
            temporary.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
        ):
            writer = csv.DictWriter(file, list(rows[0]) if rows else [])
            writer.writeheader()
            writer.writerows(
                {key: _escape_formula(value) for key, value in row.items()} for row in rows
            )

    def write_table(self, name: str, rows: Sequence[Row]) -> None:
        """Writes a summary as CSV and Markdown, and prints the Markdown."""
        self.write_csv(name, rows)
        text = _format_markdown(rows)
        _write_text(self.directory / f"{name}.md", text + "\n")
        print(text)


def prepare_output_directory(directory: Path) -> None:
    """Creates `directory`. Raises before any computation if it is not writable."""
    if directory.exists() and not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise ValueError(f"the output directory must be a writable directory, got '{directory}'")
    directory.mkdir(parents=True, exist_ok=True)


def _write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def _format_markdown(rows: Sequence[Row]) -> str:
    lines = [list(rows[0]), *([_format_cell(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def group_rows(rows: Sequence[Row], *keys: str) -> dict[tuple[Any, ...], list[Row]]:
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in keys), []).append(row)
    return groups


def get_column(rows: Sequence[Row], key: str) -> Tensor:
    return torch.tensor([row[key] for row in rows], dtype=torch.float64)


def hash_tensors(*tensors: Tensor) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]


def _escape_formula(value: object) -> object:
    """Prefixes a quote to text that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "".join(
        f"\\{character}" if character in "\\|<[*`" else character
        for character in " ".join(str(value).split())
    )
