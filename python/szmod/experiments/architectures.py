"""The five CIFAR-10 classifiers of the paper's Table 1, from RGB in [0, 1] to logits.

`width` scales the channels; 1 gives each architecture its standard size.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class Standardize(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return ((images - 0.47) / 0.25).contiguous(memory_format=torch.channels_last)


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_make_conv_layers(in_channels, out_channels, 3, stride),
            *_make_conv_layers(out_channels, out_channels)[:2],
        )
        self.shortcut = nn.Sequential(
            *_make_conv_layers(in_channels, out_channels, 1, stride)[:2] if stride > 1 else ()
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.branch(x) + self.shortcut(x))


class DenseLayer(nn.Module):
    def __init__(self, in_channels: int, growth_rate: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_make_preactivation_layers(in_channels, 4 * growth_rate, 1),
            *_make_preactivation_layers(4 * growth_rate, growth_rate, 3),
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.branch(x)], dim=1)


def _make_conv_layers(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> list[nn.Module]:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return [conv, nn.BatchNorm2d(out_channels), nn.ReLU()]


def _make_preactivation_layers(
    in_channels: int, out_channels: int, kernel_size: int
) -> list[nn.Module]:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    return [nn.BatchNorm2d(in_channels), nn.ReLU(), conv]


def _scale_channels(channels: int, width: float) -> int:
    return max(4, round(channels * width))


def _make_pooled_head(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10)]


def _make_feedforward_network(
    stages: list[list[int]], hidden_sizes: list[int], width: float
) -> nn.Sequential:
    """Builds convolution stages, each followed by pooling, then fully connected layers."""
    layers: list[nn.Module] = [Standardize()]
    channels = 3
    for stage in stages:
        for out_channels in (
            _scale_channels(standard_channels, width) for standard_channels in stage
        ):
            layers += _make_conv_layers(channels, out_channels)
            channels = out_channels
        layers.append(nn.MaxPool2d(2))
    layers.append(nn.Flatten())
    channels *= (32 >> len(stages)) ** 2
    for out_channels in (
        _scale_channels(standard_channels, width) for standard_channels in hidden_sizes
    ):
        layers += [nn.Linear(channels, out_channels), nn.ReLU()]
        channels = out_channels
    return nn.Sequential(*layers, nn.Linear(channels, 10))


def make_cnn(width: float) -> nn.Sequential:
    return _make_feedforward_network([[64, 64], [128, 128]], [256, 256], width)


def make_vgg16(width: float) -> nn.Sequential:
    return _make_feedforward_network(
        [[64] * 2, [128] * 2, [256] * 3, [512] * 3, [512] * 3], [512, 512], width
    )


def make_alexnet(width: float) -> nn.Sequential:
    return _make_feedforward_network([[64], [192], [384, 256, 256]], [4096, 4096], width)


def make_densenet(width: float) -> nn.Sequential:
    """DenseNet-BC with 40 layers, and a growth rate of 32 at full width."""
    growth_rate = _scale_channels(32, width)
    channels = 2 * growth_rate
    layers: list[nn.Module] = [Standardize(), nn.Conv2d(3, channels, 3, padding=1, bias=False)]
    for stage in range(3):
        if stage:
            layers += [*_make_preactivation_layers(channels, channels // 2, 1), nn.AvgPool2d(2)]
            channels //= 2
        layers += [DenseLayer(channels + layer * growth_rate, growth_rate) for layer in range(6)]
        channels += 6 * growth_rate
    return nn.Sequential(*layers, nn.BatchNorm2d(channels), nn.ReLU(), *_make_pooled_head(channels))


def make_resnet18(width: float) -> nn.Sequential:
    channels = _scale_channels(64, width)
    layers = [Standardize(), *_make_conv_layers(3, channels)]
    for stage in range(4):
        out_channels = _scale_channels(64 << stage, width)
        layers += [
            ResidualBlock(channels, out_channels, 2 if stage else 1),
            ResidualBlock(out_channels, out_channels, 1),
        ]
        channels = out_channels
    return nn.Sequential(*layers, *_make_pooled_head(channels))


ARCHITECTURES: dict[str, Callable[[float], nn.Sequential]] = {
    "cnn": make_cnn,
    "vgg16": make_vgg16,
    "alexnet": make_alexnet,
    "densenet": make_densenet,
    "resnet18": make_resnet18,
}
