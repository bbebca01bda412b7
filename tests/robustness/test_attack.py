import numpy as np
import pytest
import torch
from torch import nn

import szmod
from szmod.robustness import sparse_attack


def make_linear_model(shape=(3, 8, 8), classes=4):
    model = nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(shape)), classes))
    return model.requires_grad_(False)


def make_examples(model, count=6, shape=(3, 8, 8), low=0, high=256):
    images = torch.randint(low, high, (count, *shape)) / 255
    return images, model(images).argmax(1)


class RecordingModel:
    def __init__(self, model):
        self.model, self.batches = model, []

    def __call__(self, images):
        self.batches.append(images.clone())
        return self.model(images)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"three_valued": True},
        {"universal": True},
        {"universal": True, "three_valued": True},
        {"weighting": szmod.MoDo(1e-2)},
        {"weighting": szmod.Static([1, 0.1])},
        {"pixels": 1},
        {"pixels": 64},
    ],
    ids=str,
)
def test_sparse_attack_counts_every_query_and_respects_budget(options):
    model = make_linear_model()
    images, labels = make_examples(model)
    watched, options = RecordingModel(model), {"pixels": 5} | options
    result = sparse_attack(
        watched, images, labels, max_change=0.3, max_queries=150, seed=0, **options
    )
    sent = torch.stack([*watched.batches, result.images])
    assert result.queries.tolist() == [len(watched.batches)] * 6 == [150] * 6
    assert (sent != images).any(2).sum((2, 3)).max() <= options["pixels"]
    assert (sent - images).abs().max() <= 0.3
    assert 0 <= sent.min() <= sent.max() <= 1
    assert torch.equal(sent, (sent * 255).round() / 255)
    assert result.success.any()
    assert torch.equal(result.success, model(result.images).argmax(1) != labels)
    torch.testing.assert_close((images + result.perturbation).clamp(0, 1), result.images)


def test_sparse_attack_returns_smallest_adversarial_query():
    model = make_linear_model()
    images, labels = make_examples(model)
    watched = RecordingModel(model)
    result = sparse_attack(watched, images, labels, pixels=10, max_queries=200, seed=0)
    scores = torch.stack([model(batch) for batch in watched.batches])
    lead = scores.amax(2) - scores[:, range(6), labels]
    sizes = (torch.stack(watched.batches) - images).flatten(2).norm(dim=2).double()
    assert (result.l2 <= sizes.where(lead > 1e-3, torch.inf).amin(0) + 1e-6).all()
    assert torch.equal(result.first_success, 1 + (lead > 0).int().argmax(0))
    torch.testing.assert_close(result.l2.float(), (result.images - images).flatten(1).norm(dim=1))
    assert torch.equal(result.pixels, (result.images != images).any(1).sum((1, 2)))


def test_sparse_attack_on_linear_model_approaches_minimum_norm():
    model = make_linear_model(classes=2)
    images, labels = make_examples(model, 12, low=100, high=156)
    model[1].bias[0] += 0.3 - (model(images) @ torch.tensor([1.0, -1.0])).mean()
    labels = model(images).argmax(1)
    jacobian = (model[1].weight[0] - model[1].weight[1]).view(3, 64)
    min_norm = (
        model(images).diff()[:, 0].abs() / jacobian.square().sum(0).topk(10).values.sum().sqrt()
    )
    result = sparse_attack(model, images, labels, pixels=10, seed=0)
    assert result.success.all()
    assert (result.l2 >= min_norm).all()
    assert (result.l2 / min_norm).mean() < 1.2


def test_targeted_attack_reaches_targets():
    model = make_linear_model()
    images, labels = make_examples(model)
    targets = (labels + 1) % 4
    result = sparse_attack(
        model, images, labels, pixels=0.5, targets=targets, max_queries=200, seed=0
    )
    assert result.success.all()
    assert torch.equal(model(result.images).argmax(1), targets)
    assert result.pixels.max() <= 32


def test_universal_three_valued_attack_maps_all_images_to_target():
    model = make_linear_model()
    images, labels = make_examples(model, low=100, high=156)
    result = sparse_attack(
        model, images, labels, pixels=30, max_change=0.2, targets=2, universal=True,
        three_valued=True, max_queries=400, seed=0,
    )  # fmt: skip
    assert (result.perturbation * 255).round().unique().tolist() == [-51, 0, 51]
    assert model(images + result.perturbation).argmax(1).tolist() == [2] * 6


def test_sparse_attack_leaves_misclassified_and_robust_images_unchanged():
    images = torch.randint(256, (2, 1, 5, 9), dtype=torch.uint8)
    watched = RecordingModel(lambda x: torch.tensor([2.0, 0.0]).expand(len(x), 2))
    result = sparse_attack(watched, images, [1, 0], pixels=3, max_queries=60)
    assert torch.equal(result.images, images)
    assert result.success.tolist() == [True, False]
    assert result.first_success.tolist() == [1, 0]
    assert result.queries.tolist() == [1, 60]
    assert sum(map(len, watched.batches)) == 61


def test_sparse_attack_accepts_probabilities():
    model = make_linear_model()
    images, labels = make_examples(model)
    sizes = [
        sparse_attack(scores, images, labels, pixels=10, max_queries=400, seed=0).l2.mean().item()
        for scores in (lambda x: 80 * model(x), lambda x: (80 * model(x)).softmax(1))
    ]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.1)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 2, 30), (5, 7, 9)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_sparse_attack_preserves_shape_and_dtype(shape, dtype):
    images = (torch.full((2, *shape), 140) / 255).to(dtype)

    def model(x):
        assert x.dtype == dtype
        darkest = x.flatten(1).amin(1)
        return torch.stack([darkest, torch.full_like(darkest, 0.4)], 1)

    result = sparse_attack(model, images, [0, 0], pixels=1, max_queries=150, seed=0)
    assert result.success.all()
    assert model(result.images).argmax(1).tolist() == [1, 1]


@pytest.mark.parametrize("universal", [False, True])
def test_sparse_attack_is_independent_of_layout_and_batch_size(universal):
    def model(x):
        return (x * 255).round().flatten(1)[:, :160].unflatten(1, (4, 40)).sum(2)

    images, labels = make_examples(model)
    labels[1] = (labels[1] + 1) % 4
    options = {"pixels": 6, "max_queries": 70, "seed": 0, "universal": universal}
    plain = sparse_attack(model, images, labels, **options)
    assert plain.pixels.any()
    torch.testing.assert_close((images + plain.perturbation).clamp(0, 1), plain.images)
    for same in (images.to(memory_format=torch.channels_last), images.mT.contiguous().mT):
        result = sparse_attack(model, same, labels, batch_size=4, **options)
        assert torch.equal(result.images, plain.images)
        assert torch.equal(result.perturbation, plain.perturbation)


def test_sparse_attack_preserves_unchanged_pixels_exactly():
    model = make_linear_model()
    images, labels = make_examples(model, low=1)
    images -= 3e-7
    result = sparse_attack(model, images, labels, pixels=9, max_queries=80, seed=0)
    unprojected = (result.images - images).abs()
    assert result.success.any() and unprojected[unprojected > 0].min() > 0.99 / 255


def test_sparse_attack_passes_numpy_batches():
    model = make_linear_model()
    images, labels = make_examples(model)
    sizes = set()

    def scores(x):
        sizes.add(len(x))
        x[:] = x * 2  # models may write to what they are given
        return model(torch.from_numpy(x / 2)).numpy()

    original = (images * 255).round().byte().numpy()
    result = sparse_attack(
        scores, original, labels.tolist(), pixels=9, max_queries=80, batch_size=4, seed=1
    )
    plain = sparse_attack(model, images, labels, pixels=9, max_queries=80, seed=1)
    assert sizes == {4, 2}
    assert result.images.dtype == np.uint8
    np.testing.assert_array_equal(result.images, (plain.images * 255).round())


def test_sparse_attack_is_reproducible_and_has_no_side_effects():
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(), make_linear_model())
    images, labels = make_examples(model.eval())
    model.train()
    random_state, original = torch.get_rng_state(), images.clone()
    first = sparse_attack(model, images, labels, pixels=9, max_queries=60)
    second = sparse_attack(model, images, labels, pixels=9, max_queries=60, seed=first.seed)
    assert torch.equal(first.images, second.images)
    assert torch.equal(images, original)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model[0].training and model[0].num_batches_tracked == 0


def test_paper_method_matches_reference_step():
    model = make_linear_model(classes=2)
    images, _ = make_examples(model, 1, low=100, high=156)
    model[1].weight *= 30
    model[1].bias[0] += 2 - (model(images) @ torch.tensor([1.0, -1.0])).mean()
    watched = RecordingModel(model)
    result = sparse_attack(watched, images, [0], pixels=6, method="paper", max_queries=300)

    # At zero, each forward difference of the L2 norm is 1.
    jacobian = torch.stack([model[1].weight[0] - model[1].weight[1], torch.ones(192)])
    unprojected = 0.5 - 1e-3 * (jacobian @ jacobian.T).mean(1)
    step = (-0.1 * (unprojected - unprojected.mean() + 0.5) @ jacobian).view(3, 64)
    step[:, step.norm(dim=0).argsort()[:-6]] = 0
    torch.testing.assert_close((watched.batches[-1] - images).view(3, 64), step, atol=0.005, rtol=0)
    assert result.queries.item() == sum(map(len, watched.batches)) == 1 + 193 + 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": None}, "model must be callable"),
        ({"model": lambda x: x.sum((1, 2, 3))}, r"model must return .* got \(6,\)"),
        ({"model": lambda x: torch.full((6, 4), torch.nan)}, "output must be finite"),
        ({"images": torch.zeros(3, 8, 8)}, "images must have shape"),
        ({"images": torch.zeros(6, 8, 8, 3)}, "images must have shape"),
        ({"images": torch.zeros(0, 3, 8, 8)}, "images must have shape"),
        ({"images": torch.full((6, 3, 8, 8), -1.0)}, "from -1 to -1"),
        ({"images": torch.full((6, 3, 8, 8), torch.nan)}, "from nan"),
        ({"images": torch.full((6, 3, 8, 8), 0.5)}, "127.500/255"),
        ({"images": torch.zeros(6, 3, 8, 8, device="meta")}, "images must hold values"),
        ({"images": torch.zeros(1).expand(10**7, 3, 8, 8)}, "images may have at most"),
        ({"method": "paper", "images": torch.zeros(6, 3, 8, 8).half()}, "underflow in 16 bits"),
        ({"model": lambda x: torch.zeros(len(x), len(x)), "batch_size": 4}, r"\(2, 4\), got"),
        ({"labels": [0, 1]}, "labels must hold a class number for each of the 6"),
        ({"labels": [0.5] * 6}, "labels must hold"),
        ({"labels": [4] * 6}, "labels must be below the model's 4 classes"),
        ({"targets": 7}, "targets must be below"),
        ({"targets": -1}, "targets must hold"),
        ({"pixels": 0}, "pixels must be at least 1"),
        ({"pixels": 65}, "pixels must be at most 64"),
        ({"pixels": 0.001}, "fraction from 1/64"),
        ({"pixels": 20.0}, "fraction from 1/64"),
        ({"max_change": 8}, "max_change must be from 1/255 to 1"),
        ({"max_change": 0.001}, "max_change must be from 1/255 to 1"),
        ({"max_queries": 0}, "max_queries must be at least 1"),
        ({"method": "best"}, "method must be"),
        ({"method": "paper", "max_queries": 194}, "at least 195"),
        ({"weighting": szmod.MGDA()}, "weighting must be"),
        ({"weighting": szmod.Static([1, 1, 1])}, "there are 2 objectives"),
    ],
)
def test_sparse_attack_errors_name_the_argument(changes, message):
    model = make_linear_model()
    images, labels = make_examples(model)
    with pytest.raises((TypeError, ValueError), match=message):
        sparse_attack(**{"model": model, "images": images, "labels": labels, "pixels": 3} | changes)


def test_sparse_attack_memory_error_names_images():
    with pytest.raises(MemoryError, match=r"images, a Tensor of shape \(6, 3, 8, 8\)"):
        sparse_attack(lambda x: torch.empty(2**60), torch.zeros(6, 3, 8, 8), 0, pixels=1)
