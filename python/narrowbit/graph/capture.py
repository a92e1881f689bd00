"""Makes a model's blocks run as rewritten graphs. Each kind is captured when it is first called."""

import functools
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from narrowbit import private
from narrowbit.graph.caches import ANOTHER_LAYER, numbered_module
from narrowbit.graph.call import Call
from narrowbit.graph.kind import Kind
from narrowbit.graph.obstacles import is_ours
from narrowbit.graph.variant import Policy
from narrowbit.layers.linear import QuantizedLinear
from narrowbit.ops import operators

# Each takes some seconds of the first call.
MOST_KINDS = 8


@dataclass
class _Site:
    """One block's part in capturing."""

    name: str
    kind: Kind | None
    """None: it no longer captures."""
    reasons: dict[str, str]
    numbered: nn.Module | None
    """What says which layer of a cache is the block's."""

    @property
    def reason(self) -> str | None:
        """Why the block's last call ran uncaptured."""
        return self.reasons.get(self.name)


class OutsideBlocks(private.TorchDispatchMode):  # type: ignore[no-untyped-call]
    """A mode that is blind within blocks, and so lets them run captured."""


def install(
    blocks: Mapping[str, nn.Module],
    *,
    anywhere: bool = False,
    keep_attention: Container[nn.Module] = (),
    backend: str | None = None,
) -> dict[str, str]:
    """Captures the blocks that hold anything of ours, from their next call on.

    Args:
        blocks: By name.
        anywhere: Captures calls on the CPU too.
        keep_attention: The blocks in which attention that is written out by hand must stay as it is.
        backend: The back end of the calls that the rewrites make.

    Returns:
        A dictionary that, as the model runs, names each block whose last call ran uncaptured, and says why.
    """
    groups: defaultdict[tuple[Policy, object], list[str]] = defaultdict(list)
    for name, block in blocks.items():
        if any(isinstance(m, QuantizedLinear) or "narrowbit_attention" in vars(m) for m in block.modules()):
            groups[Policy(anywhere, block not in keep_attention, backend), _structure(block)].append(name)
    reasons: dict[str, str] = {}
    for rank, (policy, structure) in enumerate(sorted(groups, key=lambda key: -len(groups[key]))):
        kind = Kind(policy)
        for name in groups[policy, structure]:
            if rank >= MOST_KINDS:
                remove(blocks[name])
                reasons[name] = f"only the {MOST_KINDS} commonest kinds of block are captured"
            elif not _attach(blocks[name], _Site(name, kind, reasons, numbered_module(blocks[name]))):
                reasons[name] = "its forward was replaced before optimize"
    return reasons


def _attach(block: nn.Module, site: _Site) -> bool:
    if earlier_site := vars(block).get("narrowbit_capture"):
        vars(earlier_site).update(vars(site))
        return True
    # Beneath the block's hooks, which then run as before, and may be removed.
    slot, earlier = private.innermost_forward(block), None
    if slot is None:
        if not is_ours(block.forward):
            return False
        slot, earlier = (block, "forward"), block.forward
    forward = functools.partial(_forward, site, block, type(block).forward, earlier)
    vars(forward)["__wrapped__"] = type(block).forward.__get__(block)  # for inspect.signature
    vars(slot[0])[slot[1]] = forward
    vars(block)["narrowbit_capture"] = site
    return True


def remove(model: nn.Module) -> None:
    """Makes the model's blocks run uncaptured."""
    for module in model.modules():
        # The forward stays: a hook may have wrapped it since.
        if site := vars(module).get("narrowbit_capture"):
            site.kind = None


def _structure(block: nn.Module) -> object:
    types = tuple((name, type(module)) for name, module in block.named_modules())
    return types, tuple(parameter.shape for parameter in block.parameters())


def _forward(
    site: _Site,
    block: nn.Module,
    own: Callable[..., Any],
    earlier: Callable[..., Any] | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Stands for the block's `own` forward, or for our `earlier` replacement of it.

    Dynamo cannot look `own` up on a class that is marked with `allow_in_graph`, as diffusers' blocks are.
    """
    if torch.compiler.is_dynamo_compiling():
        return own(block, *args, **kwargs) if earlier is None else earlier(*args, **kwargs)
    if site.kind is None or private.is_within_compiled_call():
        # There, Dynamo would trace whatever is called from here.
        return type(block).forward(block, *args, **kwargs) if earlier is None else earlier(*args, **kwargs)
    is_direct = operators.is_direct()
    if not is_direct and isinstance(private.top_dispatch_mode(), OutsideBlocks):
        with private.without_top_dispatch_mode():
            return _forward(site, block, own, earlier, *args, **kwargs)
    call = Call(block, earlier, args, kwargs, getattr(site.numbered, "layer_idx", None))
    reason: str | None
    if not is_direct or private.is_observed():
        result, reason = call.run(), "a dispatch mode, a tracer or a global hook must see each operation"
    elif private.collects_within_blocks():
        result, reason = call.run(), "transformers was asked for outputs from within it"
    else:
        result, reason = site.kind.run(call)
    if call.used_another_layer:
        site.numbered, reason = None, ANOTHER_LAYER
    if reason is None:
        site.reasons.pop(site.name, None)
    else:
        site.reasons[site.name] = reason
    return result
