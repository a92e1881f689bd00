"""The last step of optimizing or loading a model."""

from collections.abc import Collection, Mapping

import torch
from torch import nn

from narrowbit import private
from narrowbit.convert.blocks import find_blocks
from narrowbit.generate import attach
from narrowbit.graph import capture
from narrowbit.graph.stacking import stack_projections
from narrowbit.racing import race_layers


def start_capture(
    roots: Mapping[str, nn.Module],
    wanted: bool | str,
    skipped: Collection[nn.Module] | None,
    backend: str | None,
    kv_cache: str | None = None,
) -> dict[str, str]:
    """Makes the blocks run as graphs and `generate` replay, or stops that. Gives the report's `uncaptured`.

    Args:
        roots: The models, by the prefix of their modules' names.
        wanted: `optimize`'s `capture`.
        skipped: The modules whose attention must stay as it is. None stands for all.
        backend: The back end that must run the calls.
        kv_cache: As in `optimize`.
    """
    reasons = _capture_blocks(roots, wanted, skipped, backend)
    for prefix, root in roots.items():
        for name, module in root.named_modules(prefix=prefix):
            if attach.can_step(module):
                attach.install(name, module, wanted, kv_cache, reasons)
    return reasons


def _capture_blocks(
    roots: Mapping[str, nn.Module],
    wanted: bool | str,
    skipped: Collection[nn.Module] | None,
    backend: str | None,
) -> dict[str, str]:
    if wanted is False or not (wanted is True or torch.cuda.is_available()):
        for root in roots.values():
            capture.remove(root)
            race_layers(root.modules())
        return {}
    private.prepare_tracing_without_gpu()
    blocks = {
        f"{prefix}.{block.name}".lstrip("."): block.module
        for prefix, root in roots.items()
        for block in find_blocks(root)
    }
    kept = {
        block for block in blocks.values() if skipped is None or any(m in skipped for m in block.modules())
    }
    for block in blocks.values():
        stack_projections(block)
    # A block's calls are raced when it is captured, with the sizes and fusions that they really have.
    within = {module for block in blocks.values() for module in block.modules()}
    race_layers(module for root in roots.values() for module in root.modules() if module not in within)
    return capture.install(blocks, anywhere=wanted is True, keep_attention=kept, backend=backend)
