"""Each family of ops, compiled and uncompiled. One objective holds many ops, to save builds."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, assert_compiled_equals_eager, reduce_to_losses

import szmod


def make_constant(*shape):
    count = torch.Size(shape).numel()
    return (torch.arange(count, dtype=torch.float64) ** 2).sin().view(shape)


def apply_smooth_ops(x):
    small, c = x.tanh() / 2, make_constant(19)
    names = "exp expm1 sin cos atan sinh cosh asinh erf erfc sigmoid neg square exp2 abs"
    yield from (getattr(torch, name)(x) for name in names.split())
    yield from (getattr(torch, name)(small) for name in ["tan", "asin", "acos", "atanh", "log1p"])
    names = "log log2 log10 sqrt rsqrt reciprocal lgamma acosh"
    yield from (getattr(torch, name)(small + 2) for name in names.split())
    yield from ((small + 2) ** power for power in (-2, -0.5, 0, 1, 3, 4, 1.7, x))
    yield from (2**x, 1 - x, 3 / (small + 2), x.atan2(c), x.hypot(c), x.lerp(c, 0.3))
    yield from (x.add(c, alpha=2), x.addcmul(x, c), c.addcdiv(x, small + 2), x.logaddexp(c))


def apply_activations(x):
    names = "relu relu6 gelu silu elu selu celu mish softplus softsign leaky_relu logsigmoid"
    yield from (getattr(F, name)(x) for name in names.split())
    yield from (F.hardtanh(x), F.hardswish(x), F.hardsigmoid(x), F.softshrink(x))
    yield from (F.gelu(x, approximate="tanh"), F.prelu(x, make_constant(1)), F.glu(x[:18]))


def apply_discontinuous_ops(x):
    c = make_constant(19)
    yield from (x.round(), x.round(decimals=1), x.floor(), x.ceil(), x.trunc(), x.sign(), x.frac())
    yield from (x > c, x <= 0.2, (x > 0) & (x < 1), (x > 1) | ~(c > x), (x > 0) ^ (c > 0), x.bool())
    yield from (x.long(), x % 0.7, x % -0.7, x.fmod(0.7), x // 0.7, x.float().double())
    yield from (x.clamp(-0.5, 0.5), x.clamp(max=c), x.maximum(c), torch.where(x > c, x, 2 * c))
    yield from (x.masked_fill(c > 0, 3.0), x.argmax(), x.argmin(), (x > 1).any(), (x > -1).all())
    yield from (
        (x > 0).sum(),
        x + (x.round() - x).detach(),
        c[x.argmax()],
        x.nan_to_num(),
        (x > 0).sum().bool(),
        F.one_hot(x.argmax(), 19),
    )
    yield torch.fake_quantize_per_tensor_affine(x.float(), 0.25, 2, -4, 7).double()


def apply_views(x):
    y = x.sin()
    yield from (y[1], y[:, 2], y[..., 1::2], y[1:, :-1, 3], y.mT, y.permute(2, 0, 1), y.flip(0, 2))
    yield from (y.flatten(), y.reshape(4, 15), y.mT.reshape(6, -1)[1:4], y[None].expand(2, 3, 4, 5))
    yield from (y.roll(2, 2), y.roll(7), y.unfold(2, 3, 2), y[0, :, :4].diagonal(), y[0].tril())
    yield from (torch.cat([y, x[:1]]), torch.stack([y, x], 2), *y.split([1, 3], 1), *y.unbind())
    yield from (F.pad(y, (1, 2, -1, 1), value=3.0), y.repeat(2, 1, 2), y.diff(), y[0].triu(1))


def apply_indexing(x):
    y, rows = x.sin(), torch.tensor([2, 0, 2, -1])
    yield from (
        y[rows],
        y[:, rows],
        y[rows, :, rows],
        y[:, rows[:, None], rows],
        y[make_constant(3, 4) > 0],
    )
    yield from (y.index_select(2, rows[:3]), y.gather(1, rows[:3].expand(3, 2, 3)))
    yield from (F.embedding(rows[:3], y[0]), y.gather(2, x.argmax(2, keepdim=True)))


def apply_edge_gathers(x):
    points, generator = x.view(30, 2), torch.Generator().manual_seed(0)
    (first, second), faces = (
        torch.randint(30, n, generator=generator) for n in [(2, 70), (140, 3)]
    )
    lengths = (points[first] - points[second]).square().sum(1)
    yield from (
        lengths.sin(),
        lengths.amax(),
        lengths.diff(),
        points[faces].prod(1),
        lengths.view(7, 10).sum(0),
    )
    yield from (x.flatten()[5:35].index_select(0, first).exp(), points.T[:, first] * x.sum())


def apply_in_place_ops(x):
    y, out = x.sin(), torch.zeros(2, 5, dtype=x.dtype)
    row = y[1]
    y[1, 1:] *= x[0, 1:]
    y[0, 0, 0] = 2.0
    out[0], out[1, 2] = y[1, 2], x.sum()
    yield row.clone()
    y.relu_().view(-1)[3:9].add_(1)
    y[y > 1.5] = 0.25
    y[:, make_constant(4) < 0] = 0.5
    torch.add(x[1, 1], x[0, 0], out=y[2, 2])
    x.mul_(2)
    yield from (y, out, row, x, (x[0] @ x[1, 0]).unsqueeze_(0))


def apply_reductions(x):
    for axis in (0, -1, (0, 2)):
        yield from (x.sum(axis), x.mean(axis, keepdim=True), x.amax(axis), x.amin(axis))
        yield from (x.var(axis), x.logsumexp(axis), x.norm(dim=axis))
    yield from (x.max(), x.min(), x.diff().abs().max(), *x.max(1), x.argmin(2), x.std(), x.prod(1))
    yield from (x.norm(order) for order in (0, 1, 3, torch.inf))
    yield from (
        x.cumsum(1),
        x.flatten().cumsum(0),
        (x.flatten()[:, None] - x.flatten()).abs().sum(1),
    )


def apply_products(x):
    a, v = make_constant(5, 7), x[0, 0]
    yield from (
        x @ a,
        a.T @ x[1].T,
        x @ x.mT,
        v @ a,
        a.T @ v,
        v @ v,
        v @ make_constant(5, 5) @ v,
        v.outer(v),
    )
    yield from (
        F.linear(x.tanh(), a.T, a[0]),
        torch.einsum("bij,bik->jk", x, x),
        (x[0] @ a).tanh() @ a.T,
    )
    yield torch.addmm(make_constant(7), x[0], a, beta=2, alpha=3)


def apply_convolutions(x):
    images = x.view(1, 2, 6, 5)
    yield F.conv2d(images, make_constant(3, 2, 3, 3), make_constant(3), padding=1).relu()
    yield F.conv2d(images, make_constant(4, 1, 2, 3), stride=(2, 1), dilation=(2, 1), groups=2)
    yield F.conv2d(make_constant(2, 2, 7, 7), images, x[0, 0, :1])
    yield F.conv1d(x, make_constant(2, 4, 2), stride=2, padding=1)
    yield from (F.max_pool2d(images, 2), F.max_pool2d(images, 3, 2, 1, ceil_mode=True))
    yield from (F.avg_pool2d(images, 2, ceil_mode=True), F.avg_pool2d(images, 3, 1, 1))
    yield from (F.adaptive_avg_pool2d(images, (3, 1)), F.adaptive_avg_pool2d(images, 1))
    yield from (F.max_pool1d(x, 2), F.avg_pool1d(x, 3, 1, 1, count_include_pad=False))


def apply_losses(x):
    scores, labels = x.view(12, 5), torch.arange(12) % 5
    targets = make_constant(12, 5).softmax(1)
    yield from (scores.softmax(1), scores.log_softmax(0), F.cross_entropy(scores, labels))
    yield F.cross_entropy(
        scores, labels, make_constant(5).exp(), ignore_index=2, label_smoothing=0.1
    )
    yield from (F.cross_entropy(scores, targets), F.cross_entropy(x, labels[:3, None].expand(3, 5)))
    yield from (loss(scores, targets) for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss))
    yield from (F.huber_loss(scores, targets, delta=0.1), F.cosine_similarity(scores, targets))
    yield from (F.binary_cross_entropy_with_logits(scores, targets), F.normalize(scores))
    yield F.binary_cross_entropy(scores.sigmoid(), targets)
    yield F.kl_div(scores.log_softmax(1), targets, reduction="batchmean")


def apply_normalizations(x):
    scale = make_constant(4).exp()
    yield from (F.layer_norm(x, (5,), make_constant(5), make_constant(5)), F.group_norm(x, 2))
    yield F.batch_norm(x, make_constant(4), scale, scale, scale)
    yield F.batch_norm(x, make_constant(4), scale.clone(), training=True)


def apply_ops_without_rules(x):
    matrix = x[0, :, :4]
    yield from (x.sort().values, x.median(), x.cumprod(1), torch.linalg.eigvalsh(matrix + matrix.T))
    yield from (x.round().sort(dim=1, stable=True).values, x.argsort(), x.quantile(0.3))
    yield from (torch.fft.rfft(x).abs(), (matrix + 9 * torch.eye(4)).inverse(), x.half().double())
    yield from (
        F.interpolate(x, scale_factor=2),
        make_constant(2, 4, 5).index_add(0, torch.tensor([1, 0, 1]), x),
    )
    y = x.clone()
    y.mT[0] += 1
    y[torch.tensor([0, 2])] = x[1]
    yield from (y, x.long() * 2**40, F.scaled_dot_product_attention(x[None], x[None], x[None]))


def make_objective(family):
    return lambda x: reduce_to_losses(list(family(x)))


@pytest.mark.parametrize("family", [apply_smooth_ops, apply_activations, apply_discontinuous_ops])
def test_elementwise_rules_match_uncompiled(family):
    assert_compiled_equals_eager(make_objective(family), torch.randn(19, dtype=torch.float64))


@pytest.mark.parametrize(
    "family",
    [
        apply_views,
        apply_indexing,
        apply_edge_gathers,
        apply_in_place_ops,
        apply_reductions,
        apply_products,
        apply_convolutions,
        apply_losses,
        apply_normalizations,
    ],
)
def test_structured_rules_match_uncompiled(target, family):
    x = torch.randn(3, 4, 5, dtype=torch.float64, device=target)
    with target:
        assert_compiled_equals_eager(make_objective(family), x)


def test_float32_erf_matches_float64(target):
    x = torch.linspace(-5, 5, 1001, device=target)
    actual = szmod.jacobian(szmod.compile(lambda x: x.erf().sum()), x, smoothing=0.5)[0]
    perturbed = (x + 0.5).double()
    assert_close(actual, (perturbed.erf() - x.double().erf()) / (perturbed - x), 2e-6)


def test_float32_exp_is_within_one_ulp():
    source = """
    template <class T> struct Custom {
      using Scalar = T;
      static constexpr int kObjectives = 1;
      static Custom make(const szmod::ops::Constants<T>&, int64_t, int64_t) { return {}; }
      int64_t point_cache_size() const { return 0; }
      int64_t sample_cache_size() const { return 0; }
      int64_t probe_cost() const { return 1; }
      szmod::Vec<T, 1> change(szmod::Site<T>, int64_t, T) const { return {}; }
      szmod::Vec<T, 1> evaluate_base_point(const auto&, const szmod::Samples<T>& samples) const {
        return {exp(szmod::packs::Pack<T, 1>(samples.x[0]))[0]};
      }
    };"""
    special = torch.tensor([0, math.inf, -math.inf, math.nan, 1e30, -1e30])
    x = torch.cat([special, 240 * torch.rand(10**5) - 120]).numpy()
    actual = szmod.CppObjective(source, 1)(x[:, None])[:, 0]
    with np.errstate(over="ignore"):
        exact = np.exp(x.astype(np.float64))
        rounded = exact.astype(x.dtype)
    is_finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~is_finite], rounded[~is_finite])
    assert (abs(actual[is_finite] - exact[is_finite]) <= np.spacing(rounded[is_finite])).all()


@torch.library.custom_op("szmod_tests::relu", mutates_args=())
def apply_custom_relu(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


@pytest.mark.parametrize(
    "fn",
    [
        apply_custom_relu,
        lambda x: x.view(torch.int64) > 4607182418800017408,
        lambda x: (5 * x).sum(dtype=torch.int64),
        lambda x: (5 * x).long().to(torch.uint8),
    ],
)
def test_ops_with_nonstandard_semantics_use_fallback(fn):
    x = torch.linspace(-1, 1, 7, dtype=torch.float64)
    assert_compiled_equals_eager(
        lambda x: reduce_to_losses([fn(x)]), x, expects_generated_code=False
    )


def test_jacobian_supports_scalar_variable_and_constant_loss():
    assert_compiled_equals_eager(lambda x: (x, 1.0, x * x), torch.tensor(2.0, dtype=torch.float64))


def test_ops_without_rules_use_fallback():
    x = torch.randn(3, 4, 5, dtype=torch.float64)
    compiled = assert_compiled_equals_eager(
        make_objective(apply_ops_without_rules), x, expects_generated_code=False, tolerance=1e-3
    )
    assert "no rule covers" in compiled.explain()
