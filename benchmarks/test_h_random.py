"""Row H: seeded perturbations, compared with MeZO's implementation."""

import pytest
import torch

import szmod
from szmod._core.variables import ParameterSpec, Variables
from szmod_ext import Setting

SIZE = 2**24


def run_mezo_pass(parameters, seed, scale):
    # torch.manual_seed would take longer than a small pass does.
    generator = torch.Generator(parameters[0].device).manual_seed(seed)
    for parameter in parameters:
        noise = parameter.new_empty(parameter.shape).normal_(generator=generator)
        parameter.add_(noise, alpha=scale)


@torch.no_grad()
def run_mezo_step(parameters, compute_loss):
    """Two forward passes, as a step with Random(1) has."""
    run_mezo_pass(parameters, 0, 1e-3)
    positive_loss = compute_loss()
    run_mezo_pass(parameters, 0, -2e-3)
    directional_derivative = (positive_loss - compute_loss()).item() / 2e-3
    run_mezo_pass(
        parameters, 0, 1e-3 - 1e-7 * directional_derivative
    )  # restores and updates in one pass


@pytest.mark.parametrize("implementation", ["szmod", "MeZO", "(copy)"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_pass(register_benchmark, device, dtype, implementation):
    x = [0.02 * torch.randn(SIZE // 32, device=device).to(dtype) for _ in range(32)]
    origin = [tensor.clone() for tensor in x]
    variables = Variables([ParameterSpec(tensor, "x") for tensor in x])
    settings = variables.make_settings()
    settings[:, Setting.STEP_SIZE], settings[:, Setting.RELATIVE_STEP_SIZE] = (
        1e-3,
        2 * variables.eps,
    )
    workload = {
        "szmod": lambda: variables.ops.perturb(x, [], [], settings, origin, 0, 0, 0, False),
        "MeZO": lambda: run_mezo_pass(x, 0, 1e-3),
        "(copy)": lambda: torch._foreach_copy_(x, origin),
    }[implementation]
    target = 6 if device.type == "cpu" else 2
    register_benchmark(
        "H",
        f"pass, per {str(dtype)[6:]} parameter",
        implementation,
        workload,
        unit_count=SIZE,
        target=target,
    )


@pytest.mark.parametrize("implementation", ["szmod", "MeZO"])
def test_language_model_step(register_benchmark, device, implementation):
    transformers = pytest.importorskip("transformers")
    # distilgpt2's architecture. The time does not depend on the weights, so none are downloaded.
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)).to(device).eval()
    tokens, parameters = torch.randint(50257, (1, 32), device=device), list(model.parameters())

    def compute_loss():
        return model(tokens, labels=tokens).loss

    optimizer = szmod.SZMOD(parameters, lr=1e-7, directions=szmod.Random(1))
    workload = (
        (lambda: run_mezo_step(parameters, compute_loss))
        if implementation == "MeZO"
        else lambda: optimizer.step(compute_loss)
    )
    register_benchmark(
        "H", "step on distilgpt2, two forward passes", implementation, workload, target=2
    )
