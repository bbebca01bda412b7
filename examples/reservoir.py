"""Finds a Pareto front of dam control policies, and compares it with NSGA-II's at equal episodes.

MO-Gymnasium's water reservoir trades flooding upstream against unmet demand for water. A small
network maps the water level to the fraction of water to release.
"""

import argparse

import mo_gymnasium
import numpy as np
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.core.problem import ElementwiseProblem
from pymoo.optimize import minimize

import szmod

HIDDEN_SIZE = 16
# The daily costs above which a policy adds no hypervolume.
REFERENCE_POINT = [4.0, 12.0]


class Reservoir(ElementwiseProblem):
    def __init__(self):
        super().__init__(n_var=3 * HIDDEN_SIZE + 1, n_obj=2, xl=-3.0, xu=3.0)
        self.env = mo_gymnasium.make("water-reservoir-v0", normalized_action=True)

    def compute_costs(self, policy, seed):
        """Returns the mean daily costs of one episode. `seed` sets the inflow and initial level."""
        input_weights, biases, output_weights = policy[:-1].reshape(3, HIDDEN_SIZE)
        level, _ = self.env.reset(seed=seed)
        rewards, truncated = [], False
        while not truncated:
            logit = (
                output_weights @ np.tanh(input_weights * (level[0] / 50 - 1) + biases) + policy[-1]
            )
            release_fraction = np.array([(1 + np.tanh(logit / 4)) / 2], dtype=np.float32)
            level, reward, _, truncated, _ = self.env.step(release_fraction)
            rewards.append(reward)
        return -np.mean(rewards, axis=0, dtype=np.float64)

    def _evaluate(self, x, out):
        out["F"] = self.compute_costs(x, seed=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--episodes", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", help="an image file for a plot of both fronts")
    options = parser.parse_args()
    problem, episodes, seed = Reservoir(), options.episodes, options.seed
    results = {
        "szmod": szmod.pareto_front(problem, max_evals=episodes, seed=seed),
        "NSGA-II": minimize(problem, NSGA2(pop_size=100), ("n_eval", episodes), seed=seed),
    }
    print(f"Hypervolume after {episodes:,} episodes, up to {REFERENCE_POINT}")
    print(f"{'':8} {'policies':>9} {'trained on':>11} {'new weather':>12}")
    axes = None
    for name, result in results.items():
        held_out = [
            np.mean([problem.compute_costs(x, test_seed) for test_seed in range(1, 6)], axis=0)
            for x in result.X
        ]
        train_volume, held_out_volume = (
            szmod.metrics.hypervolume(F, REFERENCE_POINT) for F in (result.F, held_out)
        )
        print(f"{name:8} {len(result.X):9} {train_volume:11.2f} {held_out_volume:12.2f}")
        if options.picture:
            axes = szmod.plot.front(result, names=["flooding", "unmet demand"], label=name, ax=axes)
    if options.picture:
        axes.figure.savefig(options.picture)


if __name__ == "__main__":
    main()
