"""Notes a model's calls of its blocks, so that each block can be run again by itself.

An argument that an earlier block returned is not kept: running that block again gives it. So what is kept
is, for most models, the input of one block. It is kept on the CPU.
"""

import contextlib
import io
import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from narrowbit import private
from narrowbit.convert.offloading import lent_to


@dataclass(eq=False)
class _Value:
    """A tensor among the arguments of one or more calls."""

    was_on_cpu: bool
    tensor: Tensor | None = None
    maker: int = -1
    """The place among the blocks of the one that returns it."""


@dataclass
class _Call:
    module: nn.Module
    pickled: bytes
    """The containers around the arguments as they were then. A cache, for one, changes with each block."""
    leaves: list[Any]
    autocast: torch.dtype | None
    outputs: list["weakref.ref[_Value]"] = field(default_factory=list)


def _is_container(value: object) -> bool:
    if isinstance(value, list | tuple | dict | set):
        return True
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, Tensor | ModuleType)


def _tensors(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


class _Pickler(pickle.Pickler):
    """Copies containers, and lists all else."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.leaves: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if _is_container(value):
            return None
        self.leaves.append(value)
        return len(self.leaves) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, leaves: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._leaves = leaves

    def persistent_load(self, place: Any) -> Any:
        return self._leaves[place]


class Recording:
    """The calls of some blocks. A call of a layer from outside its block counts among the block's."""

    def __init__(self, blocks: Mapping[nn.Module, nn.Module]) -> None:
        """`blocks` has the block of each layer of interest. A layer outside all blocks is its own."""
        self._layers, self._blocks = set(blocks), {block: block for block in blocks.values()} | dict(blocks)
        self._calls: dict[nn.Module, list[_Call]] = {}
        self._places: dict[nn.Module, int] = {}
        self._known: Any = WeakIdKeyDictionary()
        self._depth = 0

    @property
    def blocks(self) -> list[nn.Module]:
        """Those that were reached, in the order in which they must be run again."""
        return list(self._calls)

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Notes the calls within the block."""
        # Outside inference mode, tensors count their changes.
        with contextlib.ExitStack() as hooks, torch.inference_mode(False):
            for module in self._blocks:
                is_layer = module in self._layers  # it is run again with its hooks, and a block without
                hooks.enter_context(
                    module.register_forward_pre_hook(self._enter, with_kwargs=True, prepend=is_layer)
                )
                hooks.enter_context(module.register_forward_hook(self._leave, prepend=not is_layer))
            yield
        self._known.clear()

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        block = self._blocks[module]
        place = self._places.setdefault(block, len(self._places))
        pickler = _Pickler(file := io.BytesIO())
        pickler.dump((args, kwargs))
        leaves = [self._value(leaf, place) if isinstance(leaf, Tensor) else leaf for leaf in pickler.leaves]
        kinds = (leaf.device.type for leaf in pickler.leaves if isinstance(leaf, Tensor))
        autocast = next(
            (torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)), None
        )
        self._calls.setdefault(block, []).append(_Call(module, file.getvalue(), leaves, autocast))

    def _value(self, tensor: Tensor, place: int) -> _Value:
        version, value = self._known.get(tensor, (None, None))
        if version is None or version != private.version_of(tensor) or value.maker > place:
            value = _Value(tensor.is_cpu, tensor.detach().to("cpu", copy=True))
            self._known[tensor] = private.version_of(tensor), value
        return value  # type: ignore[no-any-return]

    def _leave(self, module: nn.Module, args: object, output: Any) -> None:
        self._depth -= 1
        if self._depth > 0:
            return
        block = self._blocks[module]
        for tensor in _tensors(output):
            value = _Value(tensor.is_cpu, maker=self._places[block])
            self._known[tensor] = private.version_of(tensor), value
            self._calls[block][-1].outputs.append(weakref.ref(value))

    def run(self, block: nn.Module, device: torch.device, until: Callable[[], bool] = lambda: False) -> None:
        """Makes the block's calls again on `device`. The blocks before it must have run."""
        with lent_to(device, block):
            for call in self._calls[block]:
                self._run(call, device)
                if until():
                    break

    def _run(self, call: _Call, device: torch.device) -> None:
        values = dict.fromkeys(leaf for leaf in call.leaves if isinstance(leaf, _Value))
        was_all_on_cpu = all(value.was_on_cpu for value in values)
        tensors = {
            value: value.tensor.to("cpu" if value.was_on_cpu and not was_all_on_cpu else device, copy=True)
            for value in values
            if value.tensor is not None
        }
        leaves = [tensors[leaf] if isinstance(leaf, _Value) else leaf for leaf in call.leaves]
        args, kwargs = _Unpickler(call.pickled, leaves).load()
        module = call.module
        with torch.autocast(device.type, call.autocast, enabled=call.autocast is not None):
            if module in self._layers:
                output = module(*args, **kwargs)
            elif private.innermost_forward(module):  # hooks that cache or offload expect the model's order
                output = type(module).forward(module, *args, **kwargs)
            else:
                output = module.forward(*args, **kwargs)
        for tensor, reference in zip(_tensors(output), call.outputs, strict=False):
            if (value := reference()) is not None and value.tensor is None:
                value.tensor = tensor.cpu()

    def forget(self, block: nn.Module) -> None:
        """Frees what only this block's calls need."""
        del self._calls[block]
