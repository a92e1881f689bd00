"""Attention and linear layers across the ranks of a `torch.distributed` group."""

from narrowbit.parallel.context import ring_attention, ulysses_attention
from narrowbit.parallel.tensor import shard

__all__ = ["ring_attention", "shard", "ulysses_attention"]
