"""narrowbit as one of diffusers' quantization methods. Importing this registers it."""

from typing import Any

import diffusers
import torch
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from diffusers.quantizers.base import DiffusersQuantizer
from torch import Tensor

from narrowbit.checkpoint.layouts.native import Encoded, dtype_named
from narrowbit.checkpoint.layouts.reading import require_floats
from narrowbit.integrations import arrival
from narrowbit.integrations.config import Method, NarrowbitConfig


class Quantizer(DiffusersQuantizer):  # type: ignore[misc]
    """Loads a float checkpoint or ours. A model keeps it as `hf_quantizer`."""

    is_serializable = is_compileable = use_keep_in_fp32_modules = True
    is_trainable = supports_parallel_loading = False
    encoded: Encoded | None = None
    """What `save_pretrained` is to write."""

    def __init__(self, quantization_config: NarrowbitConfig, **options: Any) -> None:
        if not hasattr(DiffusersQuantizer, "maybe_update_loaded_keys"):
            raise ImportError(
                f"diffusers {diffusers.__version__} is too old to load or save with narrowbit."
                " Upgrade it, or use narrowbit.save and narrowbit.from_pretrained"
            )
        super().__init__(quantization_config, **options)
        self._arrival = arrival.Arrival()
        self._files: list[str] = []
        self._keys: list[str] = []

    def get_state_dict_and_metadata(
        self, state_dict: dict[str, Tensor], safe_serialization: bool = False
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        return (
            (state_dict, {}) if self.encoded is None else (dict(self.encoded.tensors), self.encoded.metadata)
        )

    def validate_environment(self, *, device_map: object = None, **_: Any) -> None:
        arrival.refuse_disk(device_map)

    def update_torch_dtype(self, torch_dtype: torch.dtype | None) -> torch.dtype:
        """By default, our own checkpoint has the type that it was saved in."""
        self._dtype = torch_dtype or dtype_named(self.quantization_config.saved.get("dtype", "float32"))
        return self._dtype

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        """Keeps the list, which can be mended only once the model is known."""
        self._files, self._keys = checkpoint_files, list(loaded_keys)
        return self._keys

    def maybe_update_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """`from_single_file` names no files, and shows its tensors only here."""
        if not self._files:
            require_floats(state_dict)
        return state_dict

    def _process_model_before_weight_loading(self, model: Any, *, device_map: object, **_: Any) -> None:
        self._arrival = arrival.begin(model, self.quantization_config, self._files, self._dtype, device_map)
        self._keys[:] = [key for key in self._keys if key not in self._arrival.own_keys]

    def get_special_dtypes_update(self, model: Any, torch_dtype: torch.dtype) -> dict[str, torch.dtype]:
        """Sizes for a device map. A byte stands for any narrow code."""
        return dict.fromkeys(self._arrival.element_sizes, torch.int8)

    def check_if_quantized_param(self, model: Any, value: Tensor, name: str, *_: Any, **__: Any) -> bool:
        return name in self._arrival.element_sizes

    def create_quantized_param(
        self, model: Any, value: Tensor, name: str, device: Any, *_: Any, **__: Any
    ) -> None:
        self._arrival.place(name, value, torch.device(device))

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        loading, self._arrival = self._arrival, arrival.Arrival()  # lets go of the files
        loading.finish()
        model.is_quantized = (
            False  # diffusers would refuse `to(dtype)` and `from_pipe`, which our layers take
        )
        return model


AUTO_QUANTIZATION_CONFIG_MAPPING[Method.NARROWBIT.value] = NarrowbitConfig
AUTO_QUANTIZER_MAPPING[Method.NARROWBIT.value] = Quantizer
