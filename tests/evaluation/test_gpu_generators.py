"""Replay of CUDA generators, tested with a fake of torch's CUDAGeneratorImpl."""

import torch
from helpers import assert_close, f64

import szmod


class FakeCudaGenerator:
    def __init__(self):
        self.manual_seed(0)

    def manual_seed(self, seed):
        self.set_state(torch.tensor([seed, 0]))

    def get_state(self):
        return torch.tensor([self.seed, self.offset])

    def set_state(self, state):
        (self.seed, self.offset), self.mask_generator = state.tolist(), None

    def get_offset(self):
        return self.offset

    def sample_rnn_dropout(self):
        """cuDNN has a separate RNG, which it reseeds only after `set_state`."""
        if self.mask_generator is None:
            self.mask_generator = torch.Generator().manual_seed(self.seed + self.offset)
            self.offset += 4
        with torch._C.DisableTorchFunction():
            return torch.rand((), generator=self.mask_generator).item()


def compute_gradient(sample_noise):
    x = f64(1)
    szmod.SZMOD([x], 0.0).backward(lambda: 2 * x + sample_noise())
    return x.grad


def test_initialized_cudnn_dropout_is_replayed(monkeypatch):
    monkeypatch.setattr(torch.cuda, "default_generators", (generator := FakeCudaGenerator(),))
    generator.sample_rnn_dropout()
    assert_close(compute_gradient(generator.sample_rnn_dropout), [2], 1e-6)


def test_generator_created_during_first_call_is_replayed(monkeypatch):
    monkeypatch.setattr(torch.cuda, "default_generators", ())
    generator = FakeCudaGenerator()

    def sample_noise():
        torch.cuda.default_generators = (generator,)
        return generator.sample_rnn_dropout()

    assert_close(compute_gradient(sample_noise), [2], 1e-6)
