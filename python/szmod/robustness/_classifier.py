"""The user's model, as a function from images to margins. It counts what the model is sent."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from szmod._core.arrays import Floats, Indices, check_finite, to_real_tensor

# A lead this small, relative to the scores, can vanish when the model gets another batch size.
MIN_LEAD = 1e-4
MIN_PROBABILITY = torch.finfo(torch.float32).tiny


@contextmanager
def enter_eval_mode(model: object) -> Iterator[None]:
    """In training mode, queries would rewrite BatchNorm's statistics and affect each other."""
    training = (
        [part for part in model.modules() if part.training] if isinstance(model, nn.Module) else []
    )
    try:
        for part in training:
            part.training = False
        with torch.no_grad():
            yield
    finally:
        for part in training:
            part.training = True


class Classifier:
    """Queries the clean images once, when it is made."""

    def __init__(
        self,
        model: Callable[[Any], Any],
        images: Tensor,
        labels: Indices,
        targets: Indices | None,
        batch_size: int,
        as_numpy: bool,
    ) -> None:
        self._model, self.batch_size, self._as_numpy = model, batch_size, as_numpy
        self._targeted = targets is not None
        self._classes = labels if targets is None else targets
        self._class_count: int | None = None
        self.queries = np.zeros_like(labels)
        rows = np.arange(len(labels))
        scores = self._compute_scores((batch.clone() for batch in images.split(batch_size)), rows)
        for name, value in (("labels", labels), ("targets", self._classes)):
            if value.max() >= scores.shape[1]:
                raise ValueError(
                    f"{name} must be below the model's {scores.shape[1]} classes, got {value.max()}"
                )
        # Probabilities are flat wherever the model is confident, but their logarithms are not.
        self._probabilities = abs(scores.sum(1) - 1).max() < 0.01 and scores.min() >= 0
        self._min_lead = MIN_LEAD * self._to_logits(scores).std(1, ddof=1)
        self.clean_margins = self._to_margins(scores, rows)

    def compute_margins(self, batches: Iterable[Tensor], rows: Indices) -> Floats:
        """For changed copies of these rows' images: negative where the model misclassifies them."""
        return self._to_margins(self._compute_scores(batches, rows), rows)

    def compute_losses(self, batches: Iterable[Tensor], rows: Indices) -> Floats:
        """The paper's loss: the margin, or the cross-entropy of the target."""
        if not self._targeted:
            return self.compute_margins(batches, rows)
        logits = self._to_logits(self._compute_scores(batches, rows))
        of_target = logits[np.arange(len(rows)), self._classes[rows]]
        return np.logaddexp.reduce(logits, 1) - of_target

    def _compute_scores(self, batches: Iterable[Tensor], rows: Indices) -> Floats:
        np.add.at(self.queries, rows, 1)
        scores = np.concatenate([self._call_model(batch) for batch in batches])
        if not np.isfinite(scores).all():
            check_finite("the model's output", torch.from_numpy(scores))
        return scores

    def _call_model(self, batch: Tensor) -> Floats:
        output = self._model(batch.numpy() if self._as_numpy else batch)
        scores = to_real_tensor("the model's output", output)
        shape, count = tuple(scores.shape), batch.shape[0]
        if self._class_count is None and len(shape) == 2 and shape[1] >= 2:
            self._class_count = shape[1]
        if shape != (count, self._class_count):
            raise ValueError(
                "model must return a score for each of at least two classes, "
                f"shape ({count}, {self._class_count or 'classes'}), got {shape}"
            )
        # The model may write its next output to the same memory.
        return scores.to("cpu", torch.float64, copy=True).numpy()

    def _to_logits(self, scores: Floats) -> Floats:
        return np.log(np.maximum(scores, MIN_PROBABILITY)) if self._probabilities else scores

    def _to_margins(self, scores: Floats, rows: Indices) -> Floats:
        """Overwrites `scores`."""
        logits, current = self._to_logits(scores), (np.arange(len(rows)), self._classes[rows])
        lead: Floats = logits[current]
        logits[current] = -np.inf
        lead -= logits.max(1)
        return (-lead if self._targeted else lead) + self._min_lead[rows]
