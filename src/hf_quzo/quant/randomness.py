"""Private, replayable random streams that draw raw bits, which is several times quicker than drawing floats."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


class Stream:
    """Random numbers that depend on `key` alone. No global generator is read or moved."""

    def __init__(self, *key: int | str, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        self._seed = int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())
        self._host = np.random.SFC64(self._seed)
        self._generator: torch.Generator | None = None

    @property
    def generator(self) -> torch.Generator:
        """A torch generator on the stream's device, for any distribution that is not offered here."""
        if self._generator is None:
            self._generator = torch.Generator(self.device).manual_seed(self._seed)
        return self._generator

    def bits(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Integers spread evenly over the whole range of `dtype`."""
        count = math.prod(shape)
        length = count * dtype.itemsize // 8 + 1
        if self.device.type == "cuda":
            words = torch.empty(length, dtype=torch.int64, device=self.device)
            words.random_(-(2**63), None, generator=self.generator)
        else:
            words = torch.from_numpy(self._host.random_raw(length).view(np.int64))
        return words.view(dtype)[:count].view(*shape).to(self.device)

    def uniform(self, shape: Sequence[int]) -> Tensor:
        """Floats in [0, 1) with 24 bits each: 16 of their own, and 8 low ones that they share."""
        own, offset = self.uniform_parts(shape)
        return own.float().mul_(2**-16).add_(offset)

    def uniform_parts(self, shape: Sequence[int]) -> tuple[Tensor, float]:
        """`uniform` before it is put together: int16 multiples of 2⁻¹⁶, and the offset to add to them."""
        offset = 0.5 + (int(self._host.random_raw()) & 255) * 2**-24
        return self.bits(shape, torch.int16), offset

    def signs(self, shape: Sequence[int]) -> Tensor:
        """-1 and +1 as int8."""
        return self.bits(shape, torch.int8).bitwise_right_shift_(7).bitwise_or_(1)

    def normal(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(*shape, generator=self.generator, device=self.device)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator, device=self.device)
