"""A fused step on a GPU in float64, through `minimize`, and the peers of gpu_peers.py."""

import gpu_peers
import objectives
import peers
import pytest
import torch

import szmod

pytestmark = pytest.mark.usefixtures("gpu_only")

PEERS = {"JAX by hand": gpu_peers.make_jax_run, "CUDA graphs by hand": gpu_peers.make_graph_run}
PEER_STEPS = 500
# (objective, d, run count, enough steps to amortize the call overhead)
CASES = [
    ("quadratic", 10, 4096, 20_000),
    ("quadratic", 1000, 1, 10_000),
    ("quadratic", 4000, 1, 2000),
    ("chain", 10, 4096, 20_000),
    ("chain", 1000, 1, 20_000),
    ("chain", 10_000, 1, 20_000),
    ("chain", 100_000, 1, 10_000),
    ("chain", 1_000_000, 1, 3000),
]


def make_matrix(size, device):
    noise = torch.randn(size, size, dtype=torch.float64, device=device) / size
    return torch.eye(size, dtype=torch.float64, device=device) + (noise + noise.T) / 2


def make_peer_run(peer, name, matrix, rate, x, data, batch_size, steps):
    xp = torch
    if peer.startswith("JAX"):
        jax = pytest.importorskip("jax")
        jax.config.update("jax_enable_x64", True)
        xp = jax.numpy
        matrix, x, data = (xp.asarray(tensor.cpu().numpy()) for tensor in (matrix, x, data))
    compute_jacobians = (
        gpu_peers.make_quadratic_jacobian(xp, matrix)
        if name == "quadratic"
        else gpu_peers.make_chain_jacobian(xp, x.shape[1])
    )
    return PEERS[peer](compute_jacobians, rate, x, data, batch_size, steps)


@pytest.mark.parametrize("implementation", ["szmod", *PEERS])
@pytest.mark.parametrize(("name", "size", "runs", "steps"), CASES)
def test_step(register_benchmark, device, name, size, runs, steps, implementation):
    torch.manual_seed(0)
    x = torch.rand(runs, size, dtype=torch.float64, device=device)
    data = torch.randn(50, size, dtype=torch.float64, device=device) / 10
    matrix = make_matrix(size if name == "quadratic" else 1, device)
    rate, batch_size = (peers.ALPHA, 16) if name == "quadratic" else (1e-4, 1)
    if implementation == "szmod":
        fn = (
            szmod.problems.Quadratic(matrix)
            if name == "quadratic"
            else szmod.compile(objectives.make_chain(torch, None, size))
        )
        options = {"lr": rate, "weighting": szmod.MoDo(peers.GAMMA), "smoothing": peers.SMOOTHING}

        def workload():
            szmod.minimize(
                fn, x, data=data, batch_size=batch_size, steps=steps, runs=runs, **options
            )
    else:
        steps = PEER_STEPS
        workload = make_peer_run(implementation, name, matrix, rate, x, data, batch_size, steps)
    case = f"{name}, d = {size:,}" + f", {runs} runs" * (runs > 1)
    register_benchmark("fused step", case, implementation, workload, unit_count=steps, target=2)


@pytest.mark.parametrize("name", ["quadratic", "chain"])
def test_closed_form_differences_match_szmod_jacobian(device, name):
    x, row = torch.rand(2, 1, 7, dtype=torch.float64, device=device)
    matrix = make_matrix(7, device)
    fn, compute_jacobians = {
        "quadratic": (
            szmod.problems.Quadratic(matrix),
            gpu_peers.make_quadratic_jacobian(torch, matrix),
        ),
        "chain": (objectives.make_chain(torch, None, 7), gpu_peers.make_chain_jacobian(torch, 7)),
    }[name]
    expected = szmod.jacobian(lambda x: fn(x, row), x[0], smoothing=peers.SMOOTHING)
    torch.testing.assert_close(torch.cat(compute_jacobians(x, [row[None]])[0]), expected)
