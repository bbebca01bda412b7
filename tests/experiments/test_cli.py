import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import szmod
from szmod.experiments import training
from szmod.experiments.architectures import ARCHITECTURES
from szmod.experiments.cli import main
from szmod.experiments.user_images import load_images

SMALL_SWEEP_SETTINGS = "runs=2 steps=10 all_steps=3,10 all_alphas=0.01,1e3 all_gammas=0.001,0.1"
MODEL_SOURCE = """
import torch

def make():
    return lambda x: torch.stack([torch.full((len(x),), 0.9), x.flatten(1).amax(1)], 1)

def brightness(x):
    return -(x.mean((1, 2, 3))[:, None] * 255 - 29.5 - 20 * torch.arange(10)).abs()
"""


def run_reproduce(name, output_directory, settings, *extra_arguments):
    overrides = [f"--set={override}" for override in settings.split()]
    return main(
        ["reproduce", name, "--out", str(output_directory), *overrides, *map(str, extra_arguments)]
    )


def read_csv_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def model_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "user_model.py").write_text(MODEL_SOURCE)
    return tmp_path / "user_model.py"


def test_module_entry_point_lists_settings():
    command = "reproduce", "mnist", "-h"
    text = subprocess.check_output([sys.executable, "-m", "szmod", *command], text=True)
    assert "hidden=8  (--full: 512; at most 16,384)" in text


def test_interrupted_experiment_resumes_with_identical_results(tmp_path, monkeypatch):
    minimize, calls = szmod.minimize, []

    def interrupt_seventh_call(*arguments, **options):
        calls.append(options)
        if len(calls) == 7:
            raise KeyboardInterrupt
        return minimize(*arguments, **options)

    assert run_reproduce("convex", tmp_path / "uninterrupted", SMALL_SWEEP_SETTINGS) == 0
    monkeypatch.setattr(szmod, "minimize", interrupt_seventh_call)
    assert run_reproduce("convex", tmp_path, SMALL_SWEEP_SETTINGS) == 130
    assert run_reproduce("convex", tmp_path, SMALL_SWEEP_SETTINGS) == 0
    assert len(calls) == 12 + 1
    assert read_csv_rows(tmp_path / "runs.csv") == read_csv_rows(
        tmp_path / "uninterrupted" / "runs.csv"
    )
    assert json.loads((tmp_path / "settings.json").read_text())["all_steps"] == [3, 10]
    assert (tmp_path / "figure2.pdf").read_bytes().startswith(b"%PDF")
    early, late, _, diverged = read_csv_rows(tmp_path / "means.csv")[:4]
    assert diverged["r_opt"] == "nan"
    assert float(late["r_opt"]) < float(early["r_opt"])


def test_rates_smoothing_error_is_first_order(tmp_path):
    sizes = "all_steps=10,30 convex_samples=4,8 non_convex_samples=10,99 all_smoothings=1e-4,1e-3"
    assert run_reproduce("rates", tmp_path, f"runs=1 {sizes}") == 0
    slopes = {
        row["theorem"]: float(row["fitted"]) for row in read_csv_rows(tmp_path / "slopes.csv")
    }
    assert slopes["smoothing"] == pytest.approx(1, abs=0.01)


def test_toy_trajectories_match_first_order_and_front_is_stationary(tmp_path):
    settings = "steps=20 batch_size=20 gamma=0.01 all_gammas=0.01 first_order_gammas=0.01"
    assert run_reproduce("toy", tmp_path, settings) == 0
    final_points = {"SZMOD": [], "first-order MoDo": [], "static weights": []}
    for row in read_csv_rows(tmp_path / "paths.csv"):
        if row["step"] == "20":
            final_points[row["method"]] += [float(row["x1"]), float(row["x2"])]
    assert final_points["SZMOD"] == pytest.approx(final_points["first-order MoDo"], abs=1e-5)
    for row in read_csv_rows(tmp_path / "fronts.csv")[500::50]:
        x = torch.tensor([float(row["x1"]), float(row["x2"])])
        jacobian = torch.autograd.functional.jacobian(szmod.problems.Toy(), x)
        assert szmod.metrics.stationarity(jacobian) < 0.01
    assert len(list(tmp_path.glob("figure*.png"))) == 5


def test_compiled_mnist_runs_match_first_order_runs(tmp_path, mnist_directory, monkeypatch):
    monkeypatch.setenv("SZMOD_CACHE_DIR", str(tmp_path))
    settings = "runs=1 hidden=2 batch_size=4 steps=5 all_steps=5 all_alphas=1e30 all_gammas=0.1"
    assert run_reproduce("mnist", tmp_path, settings, "--data", mnist_directory) == 0
    r_opt = [float(row["r_opt"]) for row in read_csv_rows(tmp_path / "means.csv")]
    assert r_opt[:3] == pytest.approx(r_opt[3:], rel=0.05, nan_ok=True)
    assert np.isnan(r_opt).tolist() == [False, True, False] * 2


def test_table_1_includes_trained_and_user_models(tmp_path, cifar_directory, model_file):
    settings = "architectures=cnn width=0.05 first=0 images=3 shares=0.02,0.9 max_queries=20"
    options = "--data", cifar_directory, "--model", f"{model_file}:brightness"
    assert run_reproduce("cifar10", tmp_path, settings, *options) == 0
    trained_row, _, _, user_row = read_csv_rows(tmp_path / "table1.csv")
    assert (trained_row["model"], trained_row["trained"]) == ("cnn", "width 0.05, epochs 1")
    assert [user_row[key] for key in ("accuracy", "images", "success")] == ["1.0", "3", "1.0"]

    # Cached results are invalidated when the model changes.
    model_file.write_text(MODEL_SOURCE.replace("return -(", "return -(x.mean() * 1e-3 + "))
    cached_count = len(list((tmp_path / "finished").iterdir()))
    assert run_reproduce("cifar10", tmp_path, settings, *options) == 0
    assert len(list((tmp_path / "finished").iterdir())) == cached_count + 2

    # A classifier that was trained with other settings is rejected.
    assert run_reproduce("cifar10", tmp_path, f"{settings} epochs=2", *options) == 1


def test_train_improves_accuracy_and_keeps_existing_file(tmp_path, cifar_directory, capsys):
    command = [
        "train",
        "cnn",
        "--data",
        str(cifar_directory),
        "--out",
        str(tmp_path),
        "--width=0.1",
    ]
    assert main([*command, "--epochs=40"]) == 0
    assert float(capsys.readouterr().out.split()[-1].rstrip("%")) > 25
    path = tmp_path / "cnn.safetensors"
    original_bytes = path.read_bytes()
    assert main([*command, "--epochs=1"]) == 0
    assert "exists with other settings" in capsys.readouterr().out
    assert path.read_bytes() == original_bytes
    path.write_bytes(original_bytes[:-9])
    assert main(command) == 1
    assert "cnn.safetensors' is truncated" in capsys.readouterr().err


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_classifier_round_trip_preserves_scores(tmp_path, name):
    model, images = ARCHITECTURES[name](0.05).eval(), torch.rand(2, 3, 32, 32)
    training.save_classifier(model, tmp_path / "model", name, training.Recipe(1, 0.05))
    assert model(images).shape == (2, 10)
    assert torch.equal(
        training.load_classifier(tmp_path / "model", "cpu").model(images), model(images)
    )


def test_attack_results_match_for_directory_and_npz(tmp_path, model_file):
    images = np.random.default_rng(0).integers(120, 200, (3, 9, 12, 3), dtype=np.uint8)
    np.savez(tmp_path / "arrays.npz", images=images / 255, labels=[0, 0, 1])
    for image, name in zip(images, ["=cat/1.png", "=cat/more/2.PNG", "dog/é.bmp"], strict=True):
        (tmp_path / "directory" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).convert("RGBA").save(tmp_path / "directory" / name)
    (tmp_path / "directory" / "dog" / "._é.png").write_bytes(b"left by macOS")
    results = []
    for source in ("arrays.npz", "directory"):
        options = ["--images", str(tmp_path / source), "--out", str(tmp_path), "--max-queries=99"]
        assert main(["attack", f"{model_file}:make", *options]) == 0
        results.append(np.load(tmp_path / "adversarial.npz")["images"])
    np.testing.assert_array_equal(*results)
    assert (results[0].max((1, 2, 3)) > 0.9 * 255).tolist() == [True, True, False]
    assert [row["image"] for row in read_csv_rows(tmp_path / "images.csv")] == [
        "'=cat/1.png",
        "'=cat/more/2.PNG",
        "dog/é.bmp",
    ]
    (summary,) = read_csv_rows(tmp_path / "summary.csv")
    assert [summary[key] for key in ("needed no attack", "images", "success")] == ["1", "2", "1.0"]
    assert (tmp_path / "examples.png").exists()
    assert main(["attack", f"{model_file}:make", *options, "--max-queries=1"]) == 0
    assert not (tmp_path / "examples.png").exists()


@pytest.mark.parametrize(
    "command",
    [
        "reproduce convex --set runs=1 --set steps=3 --set all_steps=2,3",
        "train cnn --data cifar --epochs 1 --width 0.05",
        "attack user_model.py:brightness --cifar10 cifar --count 2 --pixels 90% --max-queries 20",
    ],
    ids=["reproduce", "train", "attack"],
)
def test_every_output_file_is_written_atomically(command, cifar_directory, model_file, monkeypatch):
    replace, replaced_paths = Path.replace, set()

    def record_replace(source, destination):
        replaced_paths.add(destination)
        return replace(source, destination)

    monkeypatch.chdir(model_file.parent)
    monkeypatch.setattr(Path, "replace", record_replace)
    assert main([*command.split(), "--out", "output"]) == 0
    output_paths = {path for path in Path("output").rglob("*") if path.is_file()}
    assert output_paths
    assert output_paths <= replaced_paths


def test_load_images_converts_dtypes_to_uint8(tmp_path):
    mask = np.eye(5, dtype=bool)[None]
    for images in (mask, mask.astype(">f2"), mask * 255):
        np.savez(tmp_path / "arrays.npz", images=images, labels=[[2.0]])
        (loaded_images, labels), _ = load_images(tmp_path / "arrays.npz", slice(0, None))
        assert loaded_images.tolist() == [(mask * 255).tolist()] and labels.tolist() == [2]


def test_load_images_raises_on_unsupported_format(tmp_path):
    (tmp_path / "cat").mkdir()
    Image.new("L", (3, 3)).save(tmp_path / "cat" / "1.png")
    (tmp_path / "cat" / "2.heic").write_bytes(b"from a phone")
    with pytest.raises(ValueError, match=r"2\.heic' cannot be read"):
        load_images(tmp_path, slice(0, None))


def test_model_error_prints_traceback_and_model_name(
    cifar_directory, model_file, monkeypatch, capsys
):
    monkeypatch.chdir(model_file.parent)
    model_file.write_text("def broken(x):\n    return x.view(7)")
    assert main(["attack", "user_model.py:broken", "--cifar10", "cifar"]) == 1
    *traceback_lines, line = capsys.readouterr().err.splitlines()
    assert '  File "user_model.py", line 2, in broken' in traceback_lines
    assert "'user_model.py:broken' failed on a batch of shape (20, 3, 32, 32)" in line


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("reproduce convex --set step=3", "a name from seed, runs, steps"),
        (
            "reproduce convex --set runs=0",
            "runs must be an integer > 0 and <= 1,000, got '0'",
        ),
        ("reproduce convex --set all_alphas=1,x", "all_alphas must be a finite number"),
        ("reproduce rates --set all_steps=10", "at least two sizes"),
        ("reproduce mnist --data missing", "found neither train-images"),
        ("reproduce cifar10 --data cifar", "first must be less than the image count 20"),
        ("reproduce cifar10 --data cifar --set first=0 --set shares=2", "1.0, got 2.0"),
        ("reproduce convex --set smoothing=1e-30", "below the resolution"),
        ("reproduce convex --out user_model.py", "must be a writable directory"),
        (
            "attack user_model.py:make --images results/attack/adversarial.npz",
            "--out must be outside",
        ),
        ("train vgg --data cifar", "got 'vgg'"),
        ("attack user_model.py --cifar10 cifar", "must be FILE.py:NAME"),
        ("attack user_model.py:other --cifar10 cifar", "defines no 'other'"),
        ("attack user_model.py:make --cifar10 cifar", "labels must be below the model's 2 classes"),
        ("attack user_model.py:make --images user_model.py", "must be a valid .npz file"),
        ("attack user_model.py:make --images cifar", "has no images"),
    ],
)
def test_user_error_prints_one_line(
    command, message, cifar_directory, model_file, monkeypatch, capsys
):
    monkeypatch.chdir(model_file.parent)
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
