"""Rows E and F: objectives written in Python, through szmod.compile, in float64."""

import objectives
import peers
import pytest
import torch

import szmod

OBJECTIVES_WITH_RULES = [
    "ackley_and_tang",
    "denoising",
    "graph_cut",
    "portfolio",
    "quantized_filter",
]


def register_objective(
    register_benchmark, device, row, name, size, batch_size, implementation, target
):
    if implementation == "CUDA graphs" and device.type != "cuda":
        pytest.skip("requires --device cuda")
    x = torch.rand(size, dtype=torch.float64)
    data = torch.randn(50, size, dtype=torch.float64) / 10
    options = {"lr": 1e-4, "weighting": szmod.MoDo(peers.GAMMA), "smoothing": peers.SMOOTHING}
    # Each implementation runs enough steps to amortize its startup time.
    steps = (
        2 * 10**6 // size if implementation == "szmod" and target > 1 else max(10**6 // size**2, 2)
    )
    if implementation == "JAX":
        jax = pytest.importorskip("jax")
        jax.config.update("jax_enable_x64", True)
        fn = getattr(objectives, f"make_{name}")(
            jax.numpy, lambda t: jax.numpy.asarray(t.numpy()), size
        )
        x, data = (jax.numpy.asarray(t.numpy()) for t in (x[None], data))
        run = peers.make_jax_run(fn, len(fn(x[0], data)), steps, batch_size, options["lr"])

        def workload():
            jax.block_until_ready(run(x, data))
    else:
        fn = getattr(objectives, f"make_{name}")(torch, lambda t: t.to(device), size)
        x, data = x.to(device), data.to(device)
        compiled, steps = szmod.compile(fn), steps if implementation == "szmod" else min(steps, 100)
        run = peers.make_vmap_run(
            fn, steps, batch_size, options["lr"], use_graphs=implementation == "CUDA graphs"
        )

        def workload():
            if implementation == "szmod":
                szmod.minimize(
                    compiled, x, data=data, batch_size=batch_size, steps=steps, **options
                )
            else:
                run(x, data)

    case = f"{name}, d = {size}, batch {batch_size}"
    register_benchmark(
        row,
        case,
        implementation,
        workload,
        unit_count=steps,
        target=target if device.type == "cpu" else 2,
    )


parametrize_implementations = pytest.mark.parametrize(
    "implementation", ["szmod", "JAX", "torch.vmap", "CUDA graphs"]
)


@parametrize_implementations
@pytest.mark.parametrize(("size", "target"), [(10, 2), (100, 5), (1000, 50)])
def test_quadratic(register_benchmark, device, size, target, implementation):
    register_objective(
        register_benchmark, device, "E", "quadratic", size, 16, implementation, target
    )


@parametrize_implementations
@pytest.mark.parametrize(
    ("size", "batch_size", "target"), [(10, 1, 3), (100, 1, 20), (1000, 1, 200), (100, 16, 20)]
)
def test_chain(register_benchmark, device, size, batch_size, target, implementation):
    register_objective(
        register_benchmark, device, "F", "chain", size, batch_size, implementation, target
    )


@parametrize_implementations
@pytest.mark.parametrize("name", [*OBJECTIVES_WITH_RULES, "sorted_spacings", "spectrum"])
def test_other_shapes(register_benchmark, device, name, implementation):
    register_objective(
        register_benchmark,
        device,
        "F+",
        name,
        1000,
        4,
        implementation,
        10 if name in OBJECTIVES_WITH_RULES else 1,
    )
