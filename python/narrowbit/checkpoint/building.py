"""`from_pretrained`: builds a transformers or diffusers model around a checkpoint's tensors."""

import contextlib
import importlib
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from narrowbit.checkpoint import files
from narrowbit.checkpoint.loading import Device, Installation, read_contents
from narrowbit.checkpoint.native import dtype_named
from narrowbit.ops.quantized import CUDA_BACKENDS
from narrowbit.ops.storage import FLOATS


def _locate(name: files.Location, subfolder: str, revision: str | None) -> Path:
    path = Path(name).expanduser()
    if not path.exists():
        if not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise FileNotFoundError(f"{path} does not exist")
        from huggingface_hub import snapshot_download

        patterns = [str(Path(subfolder, pattern)) for pattern in ("*.json", "*.safetensors")]
        path = Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    return path / subfolder


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Buffers stay real, since a model computes some that no checkpoint holds."""
    thread = threading.get_ident()

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def _empty_model(checkpoint: files.Checkpoint) -> Any:
    config = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
    if "_class_name" in config:
        library, base, name = importlib.import_module("diffusers"), "ModelMixin", config["_class_name"]
    elif config.get("architectures"):
        library, base, name = (
            importlib.import_module("transformers"),
            "PreTrainedModel",
            config["architectures"][0],
        )
    else:
        raise ValueError(
            "it names no transformers or diffusers model. Build the model and call narrowbit.load,"
            " or name a pipeline's subfolder"
        )
    kind: Any = getattr(library, str(name), None)
    if not (isinstance(kind, type) and issubclass(kind, getattr(library, base))):
        raise ValueError(f"{name!r} is no model class of {library.__name__}")
    model_class: Any = kind
    with _parameters_on_meta():
        if base == "ModelMixin":
            return model_class.from_config(config)
        config = model_class.config_class._decode_special_floats(config)
        model = model_class._from_config(model_class.config_class.from_dict(config))
    # As transformers does when it loads: the constructor ran with the model's 16-bit type as the default,
    # in which some tables of positions come out too coarse.
    for module in model.modules():
        if module._non_persistent_buffers_set:
            vars(module).pop("_is_hf_initialized", None)
    model.initialize_weights()

    manifest = checkpoint.manifest
    generation = (
        manifest.get("generation_config")
        if manifest
        else files.read_json(checkpoint.path / "generation_config.json")
    )
    if generation and model.can_generate():
        model.generation_config = library.GenerationConfig.from_dict(generation)
    return model


def _to_one_dtype(model: Any, tensors: dict[str, Tensor]) -> torch.dtype:
    """Casts another tool's floats to their commonest type, but for those that the model keeps in f32."""
    counts = Counter[torch.dtype]()
    for tensor in tensors.values():
        counts[tensor.dtype] += tensor.numel()
    dtype = max(FLOATS, key=counts.__getitem__)
    kept = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    if not hasattr(model, "base_model_prefix") or dtype == torch.float16:
        kept = (*kept, *(getattr(model, "_keep_in_fp32_modules", None) or ()))
    for name, tensor in tensors.items():
        if tensor.is_floating_point():
            tensors[name] = tensor.to(
                torch.float32 if any(f".{part}." in f".{name}." for part in kept) else dtype
            )
    return dtype


def from_pretrained(
    name_or_folder: files.Location,
    device: Device = None,
    *,
    subfolder: str = "",
    revision: str | None = None,
    backend: str | None = None,
    input_scales: str = "stored",
) -> Any:
    """A transformers or diffusers model from a quantized checkpoint. Its 16-bit weights never exist.

    Args:
        name_or_folder: What `save` or another tool wrote, or its name on the Hugging Face Hub.
        device: Where the model goes. None is the CPU, unless `backend` needs a GPU.
        subfolder: The part of a pipeline, such as "transformer".
        revision: A branch, tag or commit on the Hub.
        backend: The back end that must run the calls. None takes the best.
        input_scales: "stored" uses the checkpoint's static input scales or limit, where it has any.
            "measured" drops them, and quantizes inputs as `optimize` would.
    """
    checkpoint = files.read(_locate(name_or_folder, subfolder, revision))
    try:
        model = _empty_model(checkpoint)
    except (ImportError, OSError):
        raise
    except Exception as error:  # a model's constructor may raise anything at a bad value
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(
            f"{checkpoint.path}: no model can be built from its configuration: {cause}"
        ) from error
    contents = read_contents(checkpoint, model, input_scales)
    if checkpoint.manifest is None:
        dtype = _to_one_dtype(model, contents.tensors)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data

    target = torch.device(device if device is not None else "cuda" if backend in CUDA_BACKENDS else "cpu")
    saved_dtypes = checkpoint.manifest.get("buffer_dtypes", {}) if checkpoint.manifest else {}
    for name, buffer in model.named_buffers():
        like = (
            dtype_named(saved_dtypes[name])
            if name in saved_dtypes
            else contents.tensors.get(name, buffer).dtype
        )
        owner, _, attribute = name.rpartition(".")
        if not buffer.is_meta:  # one that was made like a parameter is filled from the checkpoint
            setattr(model.get_submodule(owner), attribute, buffer.to(target, like))
    Installation(model, contents, target, backend).commit()
    return model.eval()
