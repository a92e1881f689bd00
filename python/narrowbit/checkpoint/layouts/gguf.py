"""GGUF files, of language models and of denoisers. The `gguf` package parses them."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from narrowbit.checkpoint.configuration import differences
from narrowbit.checkpoint.contents import Contents, Stack
from narrowbit.checkpoint.files import LFS_POINTER, Checkpoint, read_json
from narrowbit.checkpoint.layouts.gguf_types import PLAIN, Array, layer_of, values_of
from narrowbit.checkpoint.rows import joined, rows_of

# By GGUF's architecture, and whether it has experts. Others store norms or projections in ways of their own.
_CLASSES = {
    ("gemma3", False): ("gemma3_text", "Gemma3ForCausalLM"),
    ("llama", False): ("llama", "LlamaForCausalLM"),
    ("llama", True): ("mixtral", "MixtralForCausalLM"),
    ("qwen2", False): ("qwen2", "Qwen2ForCausalLM"),
    ("qwen3", False): ("qwen3", "Qwen3ForCausalLM"),
    ("qwen3moe", True): ("qwen3_moe", "Qwen3MoeForCausalLM"),
}
_SIZES = {
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
# What the tensors' shapes do not tell, and a model of the same shapes may have otherwise.
_TELLING = ("num_attention_heads", "num_key_value_heads", "num_experts_per_tok", "rms_norm_eps")
_MODULES = {
    "token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head",
    "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm",
    "attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj", "attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm",
    "ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
}  # fmt: skip
_GEMMA_MODULES = _MODULES | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_ROPE_FACTORS = "rope_freqs.weight"
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def is_gguf(path: Path) -> bool:
    """Whether this is such a file. In Ollama's and the Hub's caches, its name does not say so."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(len(LFS_POINTER))
    return start.startswith(b"GGUF") or (path.suffix == ".gguf" and start != LFS_POINTER)


def parts_named(name: str) -> list[str]:
    """The names of all the files of the model that has a file of this name."""
    if (found := _SPLIT.fullmatch(name)) is None:
        return [name]
    return [f"{found[1]}-{part + 1:05}-of-{found[2]}.gguf" for part in range(max(int(found[2]), 1))]


def _open(path: Path) -> Any:
    try:
        import gguf
    except ImportError as error:
        raise ImportError("GGUF files need the gguf package: pip install gguf") from error

    class Reader(gguf.GGUFReader):  # type: ignore[misc]
        def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
            """The package's own errors do not name the tensor."""
            for field in fields:
                try:
                    super()._build_tensors(start_offs, [field])
                except ValueError as error:
                    raise ValueError(f"at {field.name}: {error}") from None
            super()._build_tensors(start_offs, fields)

    try:
        reader = Reader(path, "c")
    except (ValueError, LookupError, OverflowError) as error:
        raise ValueError(f"{path.name} is truncated or damaged: {error}") from None
    if reader.byte_order != "I":
        raise ValueError(f"{path.name} is for processors with the other order of bytes")
    return reader


def _llama3_rope(factors: Tensor, theta: float) -> dict[str, Any]:
    """The file has only what each frequency is divided by. All such models differ in the largest alone."""
    low, high, context, largest = 1.0, 4.0, 8192, float(factors.max())
    frequencies = theta ** -(torch.arange(len(factors), device="cpu") / len(factors))
    kept = ((context * frequencies / math.tau - low) / (high - low)).clamp(0, 1)
    if not factors.allclose(1 / ((1 - kept) / largest + kept), rtol=1e-3):
        raise ValueError(
            f"{_ROPE_FACTORS} follows no known rule; put the model's config.json beside the file"
        )
    bounds = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": context}
    return {"rope_type": "llama3", "factor": largest, **bounds}


class File:
    """A model's mapped GGUF file, or its several."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        """Gives the checkpoint its configuration: a config.json beside the file, or the file's own."""
        readers = [_open(checkpoint.folder / name) for name in parts_named(checkpoint.path.name)]
        self._reader = readers[0]
        self._tensors = {each.name: each for reader in readers for each in reader.tensors}
        self._architecture = self._field("general.architecture")
        self._is_language = "token_embd.weight" in self._tensors
        if self._is_language:
            self._class = _CLASSES.get((self._architecture, bool(self._size("expert_count"))))
            if self._class is None:
                known = sorted({name for name, _ in _CLASSES})
                raise ValueError(f"its architecture is {self._architecture!r}; expected one of {known}")
        checkpoint.config = read_json(checkpoint.folder / "config.json")
        if not self._is_language:
            return
        telling = {key: value for key, value in self._sizes().items() if key in _TELLING}
        # The file of a model that also sees holds only its language model.
        if "architectures" not in checkpoint.config or "vision_config" in checkpoint.config:
            checkpoint.config = self._config()
            checkpoint.stated = telling | {"rope_parameters": checkpoint.config["rope_parameters"]}
            return
        if theta := self._size("rope.freq_base"):  # where either version of transformers puts it
            telling |= {"rope_theta": theta, "rope_parameters": {"rope_theta": theta}}
        if found := next(differences(telling, checkpoint.config, "config.json"), None):
            raise ValueError(f"the config.json beside it is another model's: {found}")

    def _field(self, key: str) -> Any:
        field = self._reader.get_field(key)
        return None if field is None else field.contents()

    def _size(self, key: str) -> Any:
        return self._field(f"{self._architecture}.{key}")

    def _sizes(self) -> dict[str, Any]:
        return {ours: value for key, ours in _SIZES.items() if (value := self._size(key)) is not None}

    def _rope(self) -> dict[str, Any]:
        rope: dict[str, Any] = {"rope_type": "default", "rope_theta": self._size("rope.freq_base") or 10000.0}
        if (factors := self._tensors.get(_ROPE_FACTORS)) is not None:
            return rope | _llama3_rope(values_of(factors.tensor_type, factors.data), rope["rope_theta"])
        if (kind := self._size("rope.scaling.type")) in ("linear", "yarn"):
            rope |= {"rope_type": kind, "factor": self._size("rope.scaling.factor")}
            if kind == "yarn":
                rope["original_max_position_embeddings"] = self._size("rope.scaling.original_context_length")
        elif kind not in (None, "none"):
            raise ValueError(f"its RoPE scaling is {kind!r}; put the model's config.json beside the file")
        return rope

    def _config(self) -> dict[str, Any]:
        assert self._class is not None
        config = self._sizes()
        config.setdefault("num_key_value_heads", config.get("num_attention_heads"))
        if self._architecture == "qwen3moe":
            config |= {"num_experts": config.pop("num_local_experts"), "norm_topk_prob": True}
        if self._architecture != "qwen2":
            config["attention_bias"] = "blk.0.attn_q.bias" in self._tensors
        ends = [self._field(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot")]
        config |= {
            "model_type": self._class[0],
            "architectures": [self._class[1]],
            "vocab_size": len(self._tensors["token_embd.weight"].data),
            "tie_word_embeddings": "output.weight" not in self._tensors,
            "rope_parameters": self._rope(),
            "bos_token_id": self._field("tokenizer.ggml.bos_token_id"),
            "eos_token_id": [each for each in ends if each is not None] or None,
        }
        return config | self._gemma_config(config) if self._architecture == "gemma3" else config

    def _gemma_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """What the file does not say is as in llama.cpp, which knows the 27B model by its depth."""
        window, depth = self._size("attention.sliding_window"), config["num_hidden_layers"]
        period = (self._size("attention.sliding_window_pattern") or 6) if window else 1
        local = {"rope_type": "default", "rope_theta": self._size("rope.freq_base_swa") or 10000.0}
        share = config["hidden_size"] // config["num_attention_heads"]
        ends, tokens = config["eos_token_id"] or [], self._field("tokenizer.ggml.tokens") or []
        turn_ends = [number for number, text in enumerate(tokens) if text == "<end_of_turn>"]
        return {
            "sliding_window": window or config["max_position_embeddings"],
            "layer_types": [
                "sliding_attention" if (block + 1) % period else "full_attention" for block in range(depth)
            ],
            "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local},
            "query_pre_attn_scalar": share if depth == 62 else config["head_dim"],
            "final_logit_softcapping": self._size("final_logit_softcapping") or None,
            "eos_token_id": sorted({*ends, *turn_ends}) or None,
        }

    def _as_in_transformers(self, name: str, data: Array) -> tuple[str, Array]:
        found = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
        is_gemma = self._architecture == "gemma3"
        modules = _GEMMA_MODULES if is_gemma else _MODULES
        if found is None or found[2] not in modules:
            return name, data
        if is_gemma and found[2].endswith("norm"):
            if data.dtype.kind != "f":
                raise ValueError(f"{name} is neither F32 nor F16")
            data = data - 1  # which the model adds itself
        if self._architecture == "llama" and found[2] in ("attn_q", "attn_k"):
            # Each head's rows are interleaved for a RoPE that turns neighbours.
            heads = (found[2] == "attn_k" and self._size("attention.head_count_kv")) or self._size(
                "attention.head_count"
            )
            data = data.reshape(heads, -1, 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        block = "" if found[1] is None else f"model.layers.{found[1]}."
        return f"{block}{modules[found[2]]}.{found[3]}", data

    def _take_experts(self, contents: Contents, tensors: dict[str, Any], block: str) -> None:
        """The model holds each expert's gate and up projections as one matrix."""
        parts = [tensors.pop(f"blk.{block}.ffn_{role}_exps.weight") for role in ("gate", "up", "down")]
        first, second = (f"model.layers.{block}.mlp.experts.{name}_proj" for name in ("gate_up", "down"))
        if any(each.data.ndim != 3 for each in parts) or len({tuple(each.shape) for each in parts[:2]}) > 1:
            raise ValueError(f"{parts[0].name} and {parts[1].name} are not stacks of one shape")
        if any(each.tensor_type.name in PLAIN for each in parts):
            floats = [values_of(each.tensor_type, each.data).to(contents.dtype) for each in parts]
            contents.tensors |= {first: torch.cat(floats[:2], 1), second: floats[2]}
            return
        gate, up, down = (
            layer_of(each.name, each.tensor_type, each.data.reshape(-1, each.data.shape[2])) for each in parts
        )
        count, both = len(parts[0].data), joined(first, [gate, up])
        order = torch.arange(both.weight.shape[0], device="cpu").view(2, count, -1).transpose(0, 1).flatten()
        contents.stacks |= {
            first: Stack(rows_of(both, order), count),
            second: Stack(down, len(parts[2].data)),
        }

    def decode(self, dtype: torch.dtype | None) -> Contents:
        """Sorts the tensors into layers and the rest."""
        contents = Contents({}, {}, dtype=dtype or torch.bfloat16)
        tensors = dict(self._tensors)
        for name in self._tensors:
            if name.endswith(".ffn_down_exps.weight"):
                self._take_experts(contents, tensors, name.split(".")[1])
        for name, stored in tensors.items():
            kind, data = stored.tensor_type, stored.data
            # ComfyUI's converter reshapes what is not a matrix of whole blocks.
            shape = self._field(f"comfy.gguf.orig_shape.{name}")
            if self._is_language:
                name, data = self._as_in_transformers(name, data)
            name = name.removeprefix("model.diffusion_model.")
            if kind.name in PLAIN:
                contents.tensors[name] = values_of(kind, data).reshape(shape or (*data.shape[:-1], -1))
            elif data.ndim == 2 and shape is None and name.endswith(".weight"):
                contents.layers[name.removesuffix(".weight")] = layer_of(name, kind, data)
            else:
                contents.tensors[name] = (
                    values_of(kind, data).reshape(shape or (*data.shape[:-1], -1)).to(contents.dtype)
                )
                contents.floats_from.append(name)
        contents.tensors.pop(_ROPE_FACTORS, None)
        return contents
