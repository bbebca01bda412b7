"""Gives every call of a sweep the same random numbers, and restores the global generators."""

import hashlib
import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from szmod._core.requests import RngKey


class Source(NamedTuple):
    """A global generator. Its fingerprint changes when it is drawn from."""

    get_fingerprint: Callable[[], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]


def _make_torch_source(generator: torch.Generator) -> Source:
    def get_fingerprint() -> bytes:
        return generator.get_state().numpy().tobytes()

    return Source(get_fingerprint, generator.get_state, generator.set_state, generator.manual_seed)


def _get_numpy_fingerprint() -> object:
    # The state includes a cached normal deviate, which can be used without advancing the bits.
    state: Any = np.random.get_state(legacy=False)
    parts = [*state["state"].values(), *state.values()]
    return [p.tobytes() if isinstance(p, np.ndarray) else p for p in parts if type(p) is not dict]


_HOST_SOURCES = {
    "torch": _make_torch_source(torch.default_generator),
    "numpy": Source(
        _get_numpy_fingerprint,
        partial(np.random.get_state, False),
        np.random.set_state,
        np.random.seed,
    ),
    "python": Source(random.getstate, random.getstate, random.setstate, random.seed),
}


def hash_to_seed(value: object, byte_count: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=byte_count).digest())


class RandomnessGuard:
    """Once the objective has drawn from a global generator, each sweep seeds that generator."""

    def __init__(self, stream: int = 0) -> None:
        self.used: tuple[str, ...] = ()
        self.private: list[torch.Generator] = []
        self._stream = stream
        self._had_gpus = False
        self._replays: list[Callable[[], object]] = []
        self._restores: list[Callable[[], object]] = []
        self._sources: dict[str, Source] = {}  # those that are not replayed
        self._fingerprints: dict[str, object] = {}
        # These are slow to read, so the previous sweep's fingerprint is reused until it differs.
        self._reusable = {"numpy", "python"}
        self._reused: set[str] = set()

    @property
    def is_active(self) -> bool:
        return bool(self.used or self.private)

    def begin(self, key: RngKey) -> None:
        sources, gpus = _HOST_SOURCES.copy(), torch.cuda.default_generators
        self._had_gpus = bool(gpus)
        for i, generator in enumerate(gpus):
            sources[f"cuda:{i}"] = _make_torch_source(generator)
            # cuDNN's RNNs draw the seed of their dropout only after the generator has been set.
            generator.set_state(generator.get_state())
        self._replays = [partial(rng.set_state, rng.get_state()) for rng in self.private]
        for name in self.used:
            if source := sources.pop(name, None):
                identity = state = source.get_state()
                self._restores.append(partial(source.set_state, state))
                # Without a seed, the generator's state serves as one.
                if key[0] is not None:
                    identity = key
                elif isinstance(state, torch.Tensor):
                    identity = state.numpy().tobytes()
                self._replays.append(
                    partial(source.seed, hash_to_seed((identity, self._stream, name), 4))
                )
        self._sources, self._reused = sources, self._reusable & self._fingerprints.keys()
        for name in sources.keys() - self._reused:
            self._fingerprints[name] = sources[name].get_fingerprint()
        self.replay()

    def detect_new_generators(self, private: list[torch.Generator]) -> bool:
        """Whether the calls since `begin` may have used a generator that is not yet replayed."""
        before = self._fingerprints
        advanced = [
            n for n, source in self._sources.items() if source.get_fingerprint() != before[n]
        ]
        if not self._had_gpus:  # the call may have begun to use CUDA
            gpus = enumerate(torch.cuda.default_generators)
            advanced += [f"cuda:{i}" for i, generator in gpus if generator.get_offset()]
        # Code between the sweeps may have advanced a reused one. The repeated call will tell.
        self._reusable.difference_update(advanced)
        self.used += tuple(name for name in advanced if name not in self._reused)
        unknown = [generator for generator in private if generator not in self.private]
        self.private += unknown
        return bool(advanced or unknown)

    def replay(self) -> None:
        for replay in self._replays:
            replay()

    def end(self) -> None:
        while self._restores:
            self._restores.pop()()
