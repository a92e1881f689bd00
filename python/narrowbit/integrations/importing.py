"""Joins narrowbit to transformers and diffusers when the program imports them, which takes seconds.

The same finder answers for the modules that pickles of 0.1.0 name.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each of ours registers itself as it is imported.
_FOLLOWERS = {
    "transformers.quantizers.auto": "transformers_quantizer",
    "transformers.modeling_utils": "transformers_models",
    "peft.tuners.tuners_utils": "peft_experts",
    "diffusers.quantizers.auto": "diffusers_quantizer",
    "diffusers.models.modeling_utils": "diffusers_models",
    "diffusers.pipelines.pipeline_utils": "diffusers_pipelines",
}
_PICKLED_BY_0_1_0 = ("narrowbit.functional", "narrowbit.models", "narrowbit.quantized")


def _follow(name: str) -> None:
    if name in _FOLLOWERS:
        importlib.import_module(f"narrowbit.integrations.{_FOLLOWERS[name]}")


class _Finder:
    """Lets the other finders find a library's module, and imports ours once that has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.startswith(_PICKLED_BY_0_1_0):
            from narrowbit import migration

            return migration.find_spec(name)
        if name not in _FOLLOWERS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_follow(module: ModuleType) -> None:
                execute(module)
                _follow(module.__name__)

            loader.exec_module = execute_and_follow
        return spec


def follow_libraries() -> None:
    """Joins those that are imported now, and watches for the rest."""
    sys.meta_path.insert(0, _Finder())
    for name in _FOLLOWERS:
        if name in sys.modules:
            _follow(name)
