"""The global RNG state of Python, NumPy and torch."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def derive_seed(*parts: object) -> int:
    """A seed that depends on the parts alone."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "big") >> 1


def capture(device: torch.device = CPU) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False), "torch": torch.get_rng_state()}
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def restore(state: dict[str, Any], device: torch.device = CPU) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


def reseed(seed: int, device: torch.device = CPU) -> None:
    # With one seed, all three would be the same Mersenne Twister.
    random.seed(seed)
    np.random.seed((seed >> 31) % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the CPU's RNGs for this block, and restore their state after it."""
    before = capture()
    reseed(seed)
    try:
        yield
    finally:
        restore(before)


def draw_seeds() -> list[int]:
    """Draw a seed from each global RNG, so that two ranks get the same seed exactly if that RNG's state is equal."""
    return [random.getrandbits(32), int(np.random.randint(2**31)), int(torch.randint(2**31, (), device="cpu"))]


class ForkedRng:
    """A second state for the CPU's global RNGs. It applies inside `with`, and each block goes on from the last."""

    def __init__(self, seeds: list[int]) -> None:
        self._outer = capture()
        random.seed(seeds[0])
        np.random.seed(seeds[1])
        torch.default_generator.manual_seed(seeds[2])
        self.state = capture()
        restore(self._outer)

    def __enter__(self) -> None:
        self._outer = capture()
        restore(self.state)

    def __exit__(self, *_: object) -> None:
        self.state = capture()
        restore(self._outer)
