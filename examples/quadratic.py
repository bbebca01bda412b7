"""The paper's strongly convex problem, ten runs at once in the fused loop."""

import torch

import szmod

RUN_COUNT, VARIABLE_COUNT, SAMPLE_COUNT = 10, 10, 50

torch.manual_seed(0)
problem = szmod.problems.Quadratic.random(VARIABLE_COUNT)
population_mean = torch.ones(1, VARIABLE_COUNT, dtype=torch.float64)
data = population_mean + torch.randn(SAMPLE_COUNT, VARIABLE_COUNT, dtype=torch.float64)
initial_points = torch.randn(RUN_COUNT, VARIABLE_COUNT, dtype=torch.float64)

print(f"Mean of {RUN_COUNT} runs\n{'steps':>6} {'R_opt':>8} {'R_gen':>8} {'E_ca':>8}")
for steps in (10, 100, 500):
    result = szmod.minimize(
        problem, initial_points, runs=RUN_COUNT, data=data, batch_size=16, steps=steps, seed=0,
        lr=0.05, weighting=szmod.MoDo(1e-3), smoothing=1e-4,
    )  # fmt: skip
    # The objectives are linear in z, so the population's mean represents the population.
    errors = [
        szmod.metrics.errors(problem, x, weights, train=data, population=population_mean)
        for x, weights in zip(result.x, result.weights, strict=True)
    ]
    r_opt, _, r_gen, e_ca = torch.tensor(errors).mean(0)
    print(f"{steps:>6} {r_opt:8.4f} {r_gen:8.4f} {e_ca:8.4f}")
print(f"The last call {result.message}, with {result.nfev:,} evaluations and no gradient.")
