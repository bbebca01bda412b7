"""Row I: `project_simplex` and `min_norm`. The target is to be no slower than a peer."""

import numpy as np
import peers
import pytest
import torch

import szmod


@pytest.mark.parametrize("implementation", ["szmod", "torch.sort"])
@pytest.mark.parametrize("shape", [(3,), (100_000, 3), (1000, 100), (10**6,)], ids=str)
def test_project_simplex(register_benchmark, device, shape, implementation):
    v = torch.randn(shape, device=device)
    project = szmod.project_simplex if implementation == "szmod" else peers.project_simplex
    register_benchmark(
        "I", f"project_simplex, {shape}", implementation, lambda: project(v), target=1
    )


@pytest.mark.parametrize("implementation", ["szmod", "torch.sort"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_project_transposed(register_benchmark, device, dtype, implementation):
    v = torch.randn(10, 10_000, device=device).to(dtype).T
    project = szmod.project_simplex if implementation == "szmod" else peers.project_simplex
    register_benchmark(
        "I",
        f"project_simplex, transposed {str(dtype)[6:]}",
        implementation,
        lambda: project(v),
        target=1,
    )


@pytest.mark.parametrize("implementation", ["szmod", "SciPy nnls"])
@pytest.mark.parametrize(
    "shape", [(2, 2), (3, 10**6), (100, 10_000), (1000, 2000), (1000, 3, 10)], ids=str
)
def test_min_norm(register_benchmark, device, shape, implementation):
    from scipy.optimize import nnls

    def solve_with_scipy(jacobians):
        # The Gram matrix's root is a small matrix with the same inner products.
        values, vectors = torch.linalg.eigh(jacobians @ jacobians.mT)
        roots = (vectors * values.clamp(min=0).sqrt().unsqueeze(-2)).mT.cpu().numpy()
        ones, target = np.ones((1, shape[-2])), np.eye(shape[-2] + 1)[-1]
        for root in roots.reshape(-1, shape[-2], shape[-2]):
            weights = nnls(np.vstack([root, ones]), target)[0]
            weights /= weights.sum()

    jacobians = torch.randn(shape, dtype=torch.float64, device=device)
    solve = szmod.min_norm if implementation == "szmod" else solve_with_scipy
    register_benchmark(
        "I", f"min_norm, {shape}", implementation, lambda: solve(jacobians), target=1
    )
