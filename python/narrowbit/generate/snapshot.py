"""Notices a change to a model between two steps, as a logits processor or a streamer may make."""

import itertools
from typing import Any

from torch import nn

from narrowbit import private
from narrowbit.layers.attention import current_recipe


class Snapshot:
    """Each module's attributes, what its dictionaries and lists hold, and where its weights are."""

    def __init__(self, model: nn.Module) -> None:
        self._live: list[Any] = []
        for module in model.modules():
            self._live.append(vars(module))
            self._live += [
                value
                for name, value in vars(module).items()
                if isinstance(value, dict | list) and "state_dict" not in name and "backward" not in name
            ]
        self._copies = [dict(each) if isinstance(each, dict) else list(each) for each in self._live]
        self._tensors = list(itertools.chain(model.parameters(), model.buffers()))
        self._surroundings = self._read_surroundings()

    def _read_surroundings(self) -> object:
        return [tensor.data_ptr() for tensor in self._tensors], current_recipe(), private.is_observed()

    def holds(self) -> bool:
        """Whether the model is as it was."""
        try:
            return self._copies == self._live and self._surroundings == self._read_surroundings()
        except (RuntimeError, ValueError):  # a tensor or an array was compared with its successor
            return False
