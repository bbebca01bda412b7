"""The types of torch.ops.szmod.*. Every op writes into tensors that its caller provides."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

Tensors = Sequence[Tensor]


class RunOp(Protocol):
    """Many steps of many runs in the fused loop.

    If a run's `completed_steps` is less than `steps`, its x, moments and rule state are undefined.
    """

    def __call__(
        self,
        x: Tensor,
        constants: Tensors,
        data: Tensor | None,
        box: Tensor,
        settings: Tensor,
        moments: Tensor | None,
        rule_state: Tensor,
        seeds: Tensor,
        learning_rates: Tensor,
        history: Tensor,
        completed_steps: Tensor,
        rule_kind: int,
        rho: float,
        central: bool,
        batch_size: int,
        first_step: int,
        steps: int,
        record_every: int,
        /,
    ) -> None: ...


class SweepOp(Protocol):
    """Write an objective's `values` at the rows of x.

    With `perturbed` (sides x d) and one row, also write the `deltas` (sides x M x d) from setting
    each variable alone to its perturbed value. Those of unchanged variables may be left unwritten.
    """

    def __call__(
        self,
        x: Tensor,
        constants: Tensors,
        data: Tensor | None,
        values: Tensor,
        perturbed: Tensor | None,
        deltas: Tensor | None,
        /,
    ) -> None: ...


class ObjectiveOps(Protocol):
    """The ops of a library that was built at run time; it may have only one of them."""

    run: RunOp
    sweep: SweepOp


# fmt: off
class Ops(Protocol):
    def place_probes(self, x: Tensors, low: Tensors, high: Tensors, settings: Tensor,
                     stencil: Tensor, underflow: Tensor, /) -> None:
        """Write each coordinate's stencil; set `underflow` to 1 if a step size underflows."""

    def form_points(self, x: Tensor, stencil: Tensor, indices: Tensor | None, first_probe: int,
                    points: Tensor, /) -> None:
        """Write consecutive probes from `first_probe` on as rows; probe 0 is x itself."""

    def differences(self, values: Tensor, stencil: Tensor, jacobian: Tensor,
                    summary: Tensor, are_differences: bool, /) -> None:
        """Write the Jacobian, and as `summary` its maximum absolute entry and the base values.

        With `are_differences`, the rows of `values` after the first have had it subtracted.
        """

    def mark_free(self, x: Tensors, low: Tensors, high: Tensors, settings: Tensor,
                  first_jacobian: Tensor, second_jacobian: Tensor, rule_state: Tensor,
                  mask: Tensor, /) -> None:
        """Write 0 for variables at a bound that the descent direction crosses, and otherwise 1."""

    def weigh(self, first_jacobian: Tensor, second_jacobian: Tensor | None, mask: Tensor | None,
              rule_state: Tensor, proposed_state: Tensor, rule_kind: int, learning_rate: float,
              rho: float, scale: float, /) -> None:
        """Write the rule's next state from the product `scale * J1 @ J2.T @ coefficients`."""

    def combine(self, jacobian: Tensor, rule_state: Tensor, scale: float,
                combined: Tensor, /) -> None:
        """Write `scale * jacobian.T @ coefficients`."""

    def update(self, x: Tensors, low: Tensors, high: Tensors, settings: Tensor, moments: Tensors,
               jacobian: Tensor, rule_state: Tensor, seed: int, step: int, /) -> None:
        """Update x with the gradient `jacobian.T @ coefficients`."""

    def perturb(self, x: Tensors, low: Tensors, high: Tensors, settings: Tensor, origin: Tensors,
                seed: int, step: int, direction: int, is_negated: bool, /) -> None:
        """Set x to `origin` perturbed along one random direction."""

    def update_random(self, x: Tensors, low: Tensors, high: Tensors, settings: Tensor,
                      moments: Tensors, coefficients: Tensor, seed: int, step: int,
                      first_direction: int, /) -> None:
        """Update x with a linear combination of the directions from `first_direction` on."""

    def estimate_random(self, x: Tensors, low: Tensors, high: Tensors, settings: Tensor,
                        coefficients: Tensor, seed: int, step: int, first_direction: int,
                        estimate: Tensor, /) -> None:
        """Write the gradient estimate that `update_random` would use."""

    def project_simplex(self, rows: Tensor, projected: Tensor, /) -> None:
        """Project each row onto the probability simplex."""

    def min_norm(self, jacobians: Tensor, weights: Tensor, /) -> None:
        """Write the weights of the minimum-norm convex combination of each Jacobian's rows."""

    def draw_rows(self, row_indices: Tensor, population_size: int, seed: int,
                  first_step: int, /) -> None:
        """Write the indices of the data rows that each step uses."""

    def shuffle(self, indices: Tensor, size: int, first_position: int, seed: int,
                epoch: int, /) -> None:
        """Write the entries from `first_position` on of a random permutation of `range(size)`."""

    run_quadratic: RunOp
    run_toy: RunOp
# fmt: on
