"""`from_pretrained`: builds a transformers or diffusers model around a checkpoint's tensors."""

import os
from typing import Any

import torch

from narrowbit import private
from narrowbit.checkpoint import configuration, files
from narrowbit.checkpoint.contents import Contents
from narrowbit.checkpoint.hub import locate
from narrowbit.checkpoint.loading import (
    Device,
    Installation,
    commit,
    open_checkpoint,
    read_contents,
    target_device,
)
from narrowbit.checkpoint.modules import remove_modules
from narrowbit.errors import require_choice
from narrowbit.layers.settings import AUTO
from narrowbit.ops.storage import FLOATS


def _finish_as_transformers_does(model: Any, checkpoint: files.Checkpoint) -> None:
    from transformers import GenerationConfig

    # The constructor ran with the model's 16-bit type as the default, in which some tables of positions
    # come out too coarse.
    private.compute_buffers_again(model)
    generation = checkpoint.described("generation_config")
    if generation and model.can_generate():
        model.generation_config = GenerationConfig.from_dict(generation)


def _empty_model(checkpoint: files.Checkpoint) -> Any:
    try:
        model = configuration.empty_model(configuration.class_named_in(checkpoint.config), checkpoint.config)
        if configuration.is_transformers(model):
            _finish_as_transformers_does(model, checkpoint)
    except (ImportError, OSError):
        raise
    except Exception as error:  # a model's constructor may raise anything at a bad value
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(
            f"{checkpoint.path}: no model can be built from its configuration: {cause}"
        ) from error
    return model


def _to_one_dtype(model: Any, contents: Contents, dtype: torch.dtype) -> None:
    """Casts the floats, but for those that the model keeps in f32."""
    contents.dtype = dtype
    if configuration.is_transformers(model):
        model.config.dtype = dtype
    for layer in contents.layers.values():
        layer.dtype = layer.dtype and dtype
    kept = private.kept_in_f32(model, strictly=True)
    if configuration.is_diffusers(model) or dtype == torch.float16:
        kept += private.kept_in_f32(model, strictly=False)
    for name, tensor in contents.tensors.items():
        if tensor.is_floating_point():
            is_kept = any(f".{part}." in f".{name}." for part in kept)
            contents.tensors[name] = tensor.to(torch.float32 if is_kept else dtype)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data


def _place_buffers(model: Any, contents: Contents, device: torch.device) -> None:
    for name, buffer in model.named_buffers(remove_duplicate=False):
        dtype = contents.buffer_dtypes.get(name) or contents.tensors.get(name, buffer).dtype
        owner, _, attribute = name.rpartition(".")
        if not buffer.is_meta:  # one that was made like a parameter is filled from the checkpoint
            setattr(model.get_submodule(owner), attribute, buffer.to(device, dtype))


def from_pretrained(
    name_or_folder: files.Location,
    device: Device = None,
    *,
    subfolder: str = "",
    revision: str | None = None,
    backend: str | None = None,
    input_scales: str = "stored",
    capture: bool | str = AUTO,
    file: str | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """A transformers or diffusers model from a quantized checkpoint. Its 16-bit weights never exist.

    The model's `narrowbit_report` says what each layer has become.

    Args:
        name_or_folder: What `save` or another tool wrote, or its name on the Hugging Face Hub.
        device: Where the model goes. None is the CPU, unless `backend` needs a GPU.
        subfolder: The part of a pipeline, such as "transformer".
        revision: A branch, tag or commit on the Hub.
        backend: The back end that must run the calls. None takes the best.
        input_scales: "stored" uses the checkpoint's static input scales or limit, where it has any.
            "measured" drops them, and quantizes inputs as `optimize` would.
        capture: Whether the repeated blocks run as rewritten graphs, as in `optimize`.
        file: The one file to load, such as a GGUF file among several.
        dtype: The type of the model's floats. None is the checkpoint's commonest, or bf16 for GGUF.
    """
    target = target_device(device, backend, input_scales, capture) or torch.device("cpu")
    require_choice("dtype", dtype, (None, *FLOATS))
    checkpoint = open_checkpoint(locate(name_or_folder, subfolder, revision, file))
    with torch.inference_mode(False):  # the model may be used outside that mode
        model = _empty_model(checkpoint)
        if configuration.is_transformers(model):  # PEFT notes it as an adapter's base
            model.name_or_path = model.config.name_or_path = os.fspath(name_or_folder)
        with checkpoint.named_in_errors():
            contents = read_contents(checkpoint, model, input_scales, dtype)
            remove_modules(model, contents.absent)
            if dtype or checkpoint.manifest is None:
                _to_one_dtype(model, contents, dtype or contents.dtype)
            _place_buffers(model, contents, target)
            commit([Installation(model, contents, target, backend)], capture)
    return model.eval()
