"""Each public function returns the same values on a GPU as on the CPU, on the device of x."""

import io
from concurrent.futures import Executor, Future

import pytest
import torch
from emulation.fake_cuda import use_fake_cuda
from helpers import assert_close, make_quadratic_objectives, make_sine_tensor
from torch import nn

import szmod
import szmod_ext


class InlineExecutor(Executor):
    """Runs tasks in the calling thread, as the fake device's torch modes are thread-local."""

    def submit(self, task):
        future = Future()
        future.set_result(task())
        return future


def make_minimize_call(**options):
    def run(device):
        fn, x0 = (
            make_quadratic_objectives(make_sine_tensor(device, 2, 3)),
            make_sine_tensor(device, 3) / 2,
        )
        bounds = -torch.ones(3, device=device), 0.6
        result = szmod.minimize(fn, x0, bounds=bounds, steps=2, seed=0, smoothing=1e-3, **options)
        return result.x, result.fun, result.weights

    return run


def make_minimize_call_with_data(problem, **options):
    def run(device):
        # The data and the problem may stay on the host.
        options.update(
            data=make_sine_tensor("cpu", 9, 2), batch_size=2, lr=0.1, steps=2, runs=2, seed=0
        )
        result = szmod.minimize(problem, make_sine_tensor(device, 2, 2), smoothing=1e-3, **options)
        return result.x, result.fun, result.weights, result.history.fun

    return run


def make_training_call(**options):
    def run(device):
        torch.manual_seed(0)
        with torch.device("cpu"):
            model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).double()
            optimizer = szmod.SZMOD(model.parameters(), 0.1, seed=0, smoothing=1e-3, **options)

        def closure():
            return model(make_sine_tensor(model[0].weight.device, 5, 2)).exp().mean(0)

        # The optimizer state starts on the host, and must move to the model's device.
        optimizer.step(closure)
        model.to(device)
        optimizer.step(closure)
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
        optimizer.backward(closure)
        return model[0].weight.grad, model[0].weight, optimizer.weights, model[1].running_mean

    return run


def compute_jacobians(device):
    fn, x = (
        make_quadratic_objectives(make_sine_tensor(device, 2, 3)),
        make_sine_tensor(device, 3) * 3,
    )
    return [
        szmod.jacobian(fn, x, central=True, vectorized=vectorized) for vectorized in (False, True)
    ]


def compute_front(device):
    pytest.importorskip("moocore")
    bounds = torch.zeros(2, dtype=torch.float64, device=device), 1
    result = szmod.pareto_front(
        lambda x: (x[0], 1 - x[0] + x[1]), bounds=bounds, max_evals=30, seed=0
    )
    return result.X, result.F, szmod.metrics.hypervolume(result, [3, 3])


def run_ask_tell(device):
    search, fn = (
        szmod.AskTell(make_sine_tensor(device, 3), seed=0),
        make_quadratic_objectives(make_sine_tensor(device, 2, 3) * 2),
    )
    ids, points = search.ask()
    search.tell(ids, fn(points))
    return points, search.result().fun


def compute_metrics(device):
    jacobian, x = make_sine_tensor(device, 2, 3), make_sine_tensor(device, 3)
    options = {"x": x, "bounds": (-1, x.max())}
    error = szmod.metrics.conflict_error(jacobian, [0.5, 0.5], **options)
    return error, szmod.metrics.stationarity(jacobian, **options)


API_CALLS = {
    "quasi-Newton": make_minimize_call(),
    "coordinates": make_minimize_call(lr=0.1, update="adam", callback=lambda result: None),
    "vectorized blocks": make_minimize_call(
        lr=0.1, vectorized=True, directions=szmod.Coordinates(block=2)
    ),
    "random": make_minimize_call(lr=0.1, directions=szmod.Random(4), weighting=szmod.MoCo()),
    "executor": make_minimize_call(lr=0.1, executor=InlineExecutor()),
    "fused quadratic": make_minimize_call_with_data(
        szmod.problems.Quadratic.random(2), update="adam"
    ),
    "fused toy": make_minimize_call_with_data(szmod.problems.Toy()),
    "stepwise toy": make_minimize_call_with_data(szmod.problems.Toy(), weighting=szmod.MoCo()),
    "optimizer": make_training_call(bounds=(-torch.ones(2), 2), weighting=szmod.MoCo()),
    "optimizer, random": make_training_call(directions=szmod.Random(2), update="adam"),
    "jacobian": compute_jacobians,
    "front": compute_front,
    "ask and tell": run_ask_tell,
    "metrics": compute_metrics,
}


@pytest.mark.parametrize("name", API_CALLS)
@pytest.mark.parametrize("default_device", ["cpu", "gpu"])
def test_gpu_results_match_cpu_results(gpu, default_device, name):
    expected = API_CALLS[name](torch.device("cpu"))
    with gpu as device, torch.device(device if default_device == "gpu" else "cpu"):
        actual = API_CALLS[name](device)
        assert actual[0].device == device
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, 1e-6)


@pytest.mark.parametrize("options", [{"lr": 0.1}, {"lr": 0.1, "weighting": szmod.MoCo()}, {}])
def test_minimize_resumes_from_gpu_checkpoint(gpu, options, tmp_path):
    with gpu as device:
        problem, x0 = szmod.problems.Quadratic.random(3), make_sine_tensor(device, 3)
        results = [
            szmod.minimize(problem, x0, steps=steps, checkpoint=tmp_path / name, seed=0, **options)
            for steps, name in ((1, "resumed"), (3, "resumed"), (3, "uninterrupted"))
        ]
        results[1].save(tmp_path / "result")
        results[1].to_csv(tmp_path / "table")
    assert_close(szmod.Result.load(tmp_path / "result").x, results[2].x, 0)


def test_fake_device_rejects_device_mismatches():
    with use_fake_cuda() as device:
        gpu_tensor, host_tensor = torch.ones(1, 2, device=device), torch.ones(1, 2)
        for invalid_call in (
            lambda: gpu_tensor + host_tensor,
            lambda: gpu_tensor.double().numpy(),
            lambda: host_tensor[gpu_tensor.long() - 1],
            lambda: torch.ops.szmod.project_simplex(gpu_tensor, host_tensor),
            lambda: szmod_ext.get_ops(host_tensor.device).project_simplex(gpu_tensor, gpu_tensor),
        ):
            with pytest.raises(RuntimeError, match="must be on"):
                invalid_call()


def test_step_disables_and_restores_cudnn_tf32(monkeypatch):
    cudnn, x, recorded_settings = torch.backends.cudnn, torch.ones(1), []

    def closure():
        recorded_settings.append(
            (cudnn.allow_tf32, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision)
        )
        return x

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    szmod.SZMOD([closure()], 0.1).step(closure)
    closure()
    assert recorded_settings[0] == recorded_settings[-1] == (True, "tf32", "tf32")
    assert "tf32" not in recorded_settings[1]
