"""Running a model on example inputs, to measure its errors."""

import contextlib
import copy
import inspect
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from tqdm import tqdm

from narrowbit.convert.distributed import style_and_mesh
from narrowbit.convert.offloading import lent_to, running_on

_CACHE = "past_key_values"


def progress(label: str, unit: str, items: Iterable[Any] | None = None, total: int | None = None) -> Any:
    """A bar that shows on a terminal, once the work has taken a second."""
    return tqdm(items, label, total, unit=unit, disable=None, delay=1, leave=False)


def _squares(actual: Tensor, expected: Tensor) -> Tensor:
    """The squared norms of the difference and of `expected`. Equal infinities count for nothing."""
    actual, expected = actual.float(), expected.float()
    difference = torch.where(actual == expected, 0, actual - expected)
    return torch.stack([difference.norm(), expected.nan_to_num(0, 0, 0).norm()]).cpu().double().square()


def _relative(squares: Tensor) -> float:
    difference, expected = squares.tolist()
    if difference == 0:
        return 0.0
    return math.sqrt(difference / expected) if expected > 0 and math.isfinite(difference) else math.inf


def _float_outputs(output: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor):
            if leaf.is_floating_point():
                yield leaf
        elif hasattr(leaf, "__array_interface__"):  # a pipeline's arrays and images
            import numpy

            yield torch.tensor(numpy.asarray(leaf), dtype=torch.float32)


class LayerErrors:
    """How far the outputs of layers' replacements are from their own."""

    def __init__(self) -> None:
        self._sums: dict[nn.Module, Tensor] = {}

    def of(self, module: nn.Module) -> float | None:
        """The relative L2 error. None: it was not called."""
        return _relative(self._sums[module]) if module in self._sums else None

    @contextlib.contextmanager
    def measuring(self, replacements: Mapping[nn.Module, nn.Module]) -> Iterator[None]:
        """Within the block, each replacement is given its module's inputs too."""

        def compare(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> None:
            layer, device = replacements[module], output.device
            inputs = [
                each.to(device) if isinstance(each, Tensor) else each for each in (*args, *kwargs.values())
            ]
            with lent_to(device, layer):
                self._sums[module] = self._sums.get(module, 0) + _squares(layer(*inputs), output)

        with contextlib.ExitStack() as hooks:
            for module in replacements:
                hooks.enter_context(module.register_forward_hook(compare, with_kwargs=True, prepend=True))
            yield


class Calibration:
    """Runs a model on its examples, and compares with the first run."""

    def __init__(self, model: Any, roots: Iterable[nn.Module], examples: Any) -> None:
        self._model = model
        self._modules = [module for root in roots for module in root.modules()]
        if any(map(style_and_mesh, self._modules)):
            raise ValueError("example_inputs cannot measure a model that is split across ranks")
        self._examples = [examples] if isinstance(examples, Mapping) else examples
        listed = isinstance(self._examples, Sequence) and len(self._examples) > 0
        if not (listed and all(isinstance(example, Mapping) for example in self._examples)):
            raise TypeError("example_inputs must be a dict of keyword arguments, or a non-empty list of them")
        if not all(self._examples):
            raise ValueError("example_inputs has an example with no arguments")
        for leaf in tree_leaves([dict(example) for example in self._examples]):
            if isinstance(leaf, Tensor) and (leaf.numel() == 0 or leaf.isnan().any()):
                raise ValueError("example_inputs has a tensor that is empty or holds NaN")
        self._expected: list[Tensor] = []

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Within the block the model is in eval mode, and random numbers start from one state."""
        training = [module for module in self._modules if module.training]
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
        try:
            for module in training:
                module.training = False
            with torch.no_grad(), torch.random.fork_rng(devices):
                yield
        finally:
            for module in training:
                module.training = True

    def visiting(self, devices: dict[nn.Module, torch.device]) -> contextlib.AbstractContextManager[None]:
        """`running_on`, unless an example brings a cache, which would stay behind on the CPU."""
        return running_on({} if any(_CACHE in example for example in self._examples) else devices)

    def run_floats(self) -> None:
        """Runs the unchanged model."""
        with self.evaluating():
            self._expected = [output.to("cpu", copy=True) for output in self._outputs()]
        if not self._expected:
            raise ValueError("example_inputs gave no floating-point output to compare")

    def output_error(self) -> float:
        """The largest relative L2 error among the tensors that the model now returns."""
        with self.evaluating():
            pairs = zip(self._outputs(), self._expected, strict=True)
            return max(_relative(_squares(actual, expected.to(actual.device))) for actual, expected in pairs)

    def _outputs(self) -> Iterator[Tensor]:
        for example in progress("Running", "example", self._examples):
            yield from self._call(example)

    def _call(self, example: Mapping[str, Any]) -> Iterator[Tensor]:
        # A call may change its inputs: caches grow, and generators advance.
        fresh = tree_map(
            lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf), dict(example)
        )
        names = (
            inspect.signature(self._model.forward).parameters if isinstance(self._model, nn.Module) else ()
        )
        if "use_cache" in names and _CACHE not in fresh:
            fresh.setdefault("use_cache", False)  # nothing would read it
        return _float_outputs(self._model(**fresh))
