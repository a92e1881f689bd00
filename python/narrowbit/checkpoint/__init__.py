"""Saving quantized models, and loading ours and other tools' without requantizing."""

from narrowbit.checkpoint.building import from_pretrained
from narrowbit.checkpoint.loading import load
from narrowbit.checkpoint.saving import save

__all__ = ["from_pretrained", "load", "save"]
