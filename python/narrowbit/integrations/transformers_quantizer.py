"""narrowbit as one of transformers' quantization methods. Importing this registers it."""

import os
import re
from typing import Any

import transformers
from torch import Tensor
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from transformers.quantizers.base import HfQuantizer

from narrowbit import private
from narrowbit.checkpoint.layouts.native import Encoded
from narrowbit.checkpoint.modules import is_sharded
from narrowbit.integrations import arrival
from narrowbit.integrations.config import Method, NarrowbitConfig

SUPPORTED = int(transformers.__version__.split(".")[0]) >= 5
# Without it, early versions of transformers read every float weight onto its device before converting any.
_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"


class Quantizer(HfQuantizer):  # type: ignore[misc]
    """Loads a float checkpoint or ours. A model keeps it as `hf_quantizer`."""

    is_trainable = False
    is_compileable = True
    encoded: Encoded | None = None
    """What `save_pretrained` is to write."""
    _has_set_variable = False

    def __init__(self, quantization_config: NarrowbitConfig, **_: Any) -> None:
        if not SUPPORTED:
            raise ImportError(
                f"narrowbit needs transformers 5.0 or later, and this is {transformers.__version__}"
            )
        # transformers calls on a method for each weight only if the checkpoint is not quantized yet.
        super().__init__(quantization_config, pre_quantized=False)
        self._arrival = arrival.Arrival()

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        return (None, {}) if self.encoded is None else (dict(self.encoded.tensors), self.encoded.metadata)

    def _process_model_before_weight_loading(
        self, model: Any, *, device_map: Any, checkpoint_files: list[str] | None, **_: Any
    ) -> None:
        ties = model.all_tied_weights_keys
        self._arrival = arrival.begin(
            model, self.quantization_config, checkpoint_files or (), model.config.dtype, device_map,
            ties=ties, keep_attention=private.asked_for_eager(model),
        )  # fmt: skip
        self._shapes = {name: each.shape for name, each in model.named_parameters(remove_duplicate=False)}
        for target, source in list(ties.items()):
            if target in self._arrival.element_sizes or source in self._arrival.element_sizes:
                del ties[target]
        if parts := {re.escape(key.rpartition(".")[2]) for key in self._arrival.own_keys}:
            private.ignore_keys(model, rf"\.({'|'.join(sorted(parts))})$")
        if isinstance(self._arrival, arrival.FloatArrival) and _ONE_AT_A_TIME not in os.environ:
            os.environ[_ONE_AT_A_TIME], self._has_set_variable = "1", True

    def _unset_variable(self) -> None:
        if self._has_set_variable:
            os.environ.pop(_ONE_AT_A_TIME, None)
            self._has_set_variable = False

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        """Our layout holds tensors as the model does."""
        is_ours = isinstance(self._arrival, arrival.StoredArrival)
        return [each for each in conversions if not (is_ours and hasattr(each, "operations"))]

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self._arrival.element_sizes.get(param_name, param.element_size())

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._arrival.element_sizes

    def get_quantize_ops(self) -> Any:
        self._unset_variable()  # the loader has read it by now, and may yet fail
        return self

    def convert(self, tensors: dict[str, Any], *, missing_keys: set[str], **_: Any) -> dict[str, Any]:
        """The loader's last operation on a weight. Gives back what it is still to set."""
        for key in tensors.keys() & self._arrival.element_sizes:
            value = tensors.pop(key)
            tensor = value[0] if isinstance(value, list) else value
            self._arrival.place(key, tensor, tensor.device)
            missing_keys.discard(key)
        return tensors

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        self._unset_variable()
        loading, shapes = self._arrival, self._shapes
        self._arrival, self._shapes = arrival.Arrival(), {}  # lets go of the files
        arrival.refuse_disk(getattr(model, "hf_device_map", None))
        # With a quantizer, transformers takes a tensor of any shape.
        for name, each in () if is_sharded(model) else model.named_parameters():
            if each.shape != shapes.get(name, each.shape):
                raise ValueError(
                    f"{name} has shape {list(each.shape)} in the checkpoint; expected {list(shapes[name])}"
                )
        loading.finish()
        return model


AUTO_QUANTIZATION_CONFIG_MAPPING[Method.NARROWBIT.value] = NarrowbitConfig
AUTO_QUANTIZER_MAPPING[Method.NARROWBIT.value] = Quantizer
