"""Measuring errors on example inputs."""

import contextlib
import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from narrowbit.convert.distributed import style_and_mesh
from narrowbit.layers.linear import QuantizedLinear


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


class Calibration:
    """Runs a model on its examples, in eval mode and from one seed, and compares with the first run."""

    def __init__(self, model: Any, roots: Iterable[nn.Module], examples: Any) -> None:
        self._model = model
        self._modules = [module for root in roots for module in root.modules()]
        if any(map(style_and_mesh, self._modules)):
            raise ValueError("example_inputs cannot measure a model that is split across ranks")
        self._examples = [examples] if isinstance(examples, Mapping) else examples
        listed = isinstance(self._examples, Sequence) and len(self._examples) > 0
        if not (listed and all(isinstance(example, Mapping) for example in self._examples)):
            raise TypeError("example_inputs must be a dict of keyword arguments, or a non-empty list of them")
        self._expected: list[Tensor] = []

    def layer_errors(self, layers: Mapping[nn.Module, QuantizedLinear]) -> dict[nn.Module, float]:
        """Runs the unchanged model. Gives the relative L2 error of each replacement that was reached."""
        sums: dict[nn.Module, Tensor] = {}

        def compare(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> None:
            squares = _squares(layers[module](*args, *kwargs.values()), output)
            sums[module] = sums.get(module, 0) + squares

        with contextlib.ExitStack() as hooks:
            for module in layers:
                hooks.enter_context(module.register_forward_hook(compare, with_kwargs=True, prepend=True))
            self._expected = self._run()
        if not self._expected:
            raise ValueError("example_inputs gave no floating-point output to compare")
        return {module: _relative(squares) for module, squares in sums.items()}

    def output_error(self) -> float:
        """The largest relative L2 error among the tensors that the model now returns."""
        pairs = zip(self._run(), self._expected, strict=True)
        return max(_relative(_squares(actual, expected)) for actual, expected in pairs)

    def _run(self) -> list[Tensor]:
        training = [module for module in self._modules if module.training]
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
        try:
            for module in training:
                module.training = False
            with torch.no_grad(), torch.random.fork_rng(devices):
                return [output for example in self._examples for output in self._call(example)]
        finally:
            for module in training:
                module.training = True

    def _call(self, example: Mapping[str, Any]) -> list[Tensor]:
        # A call may change its inputs: caches grow, and generators advance.
        fresh = tree_map(
            lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf), dict(example)
        )
        return [output.clone() for output in _float_outputs(self._model(**fresh))]
