"""The sizes of one rank's GDN, and what its delta rule takes."""

from typing import NamedTuple

from torch import Tensor


class GdnHeads(NamedTuple):
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int

    @property
    def sections(self) -> list[int]:
        """Returns the projection's widths: query, key and value, which are convolved, then z, beta and alpha."""
        key_width = self.key_heads * self.key_dim
        value_width = self.value_heads * self.value_dim
        return [key_width, key_width, value_width, value_width, self.value_heads, self.value_heads]


class RuleInputs(NamedTuple):
    q: Tensor  # [seq, batch, key heads, key dim]
    k: Tensor
    v: Tensor  # [seq, batch, value heads, value dim]
    log_decay: Tensor  # [seq, batch, value heads], in fp32
    beta: Tensor
