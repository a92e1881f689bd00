"""The models that models.py times. They have full width, few layers and random weights."""

import functools
from collections.abc import Callable
from typing import Any

import timm
import torch
from diffusers import FluxTransformer2DModel, SD3Transformer2DModel, WanTransformer3DModel
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaModel, StaticCache

PROMPT = 512
CACHE = 1024

Step = Callable[[], Tensor]
Workload = tuple[nn.Module, Callable[[nn.Module, Any], Step]]
"""A model, and what makes one step from a version of it and the function that calls that version."""


def normal(*shape: int) -> Tensor:
    """A model input."""
    return torch.randn(shape, dtype=torch.bfloat16)


def forward_pass(model: nn.Module, **inputs: Any) -> Workload:
    """A workload whose step is one call."""

    def step(call: Any) -> Tensor:
        output = call(**inputs)
        return output if isinstance(output, Tensor) else output[0]  # type: ignore[no-any-return]

    return model, lambda _, call: functools.partial(step, call)


def flux() -> Workload:
    """FLUX.1: 2 double and 4 single blocks, 4096 + 512 tokens."""
    grid = torch.cartesian_prod(torch.arange(1), torch.arange(64), torch.arange(64))
    return forward_pass(
        FluxTransformer2DModel(num_layers=2, num_single_layers=4),
        hidden_states=normal(1, 4096, 64),
        encoder_hidden_states=normal(1, 512, 4096),
        pooled_projections=normal(1, 768),
        timestep=torch.tensor([0.5]),
        img_ids=grid.float(),
        txt_ids=torch.zeros(512, 3),
    )


def sd3() -> Workload:
    """SD3.5 large: 3 blocks, batch 2, 4096 + 333 tokens."""
    model = SD3Transformer2DModel(
        num_layers=3, num_attention_heads=38, caption_projection_dim=2432, qk_norm="rms_norm"
    )
    return forward_pass(
        model,
        hidden_states=normal(2, 16, 128, 128),
        encoder_hidden_states=normal(2, 333, 4096),
        pooled_projections=normal(2, 2048),
        timestep=torch.tensor([500.0, 500.0]),
    )


def wan(batch: int = 1) -> Workload:
    """Wan2.1 1.3B: 2 blocks, 32760 tokens."""
    return forward_pass(
        WanTransformer3DModel(num_layers=2, num_attention_heads=12, ffn_dim=8960),
        hidden_states=normal(batch, 16, 21, 60, 104),
        encoder_hidden_states=normal(batch, 512, 4096),
        timestep=torch.tensor([500] * batch),
    )


def wan4() -> Workload:
    """Wan2.1 1.3B as above, at batch 4."""
    return wan(4)


def vit() -> Workload:
    """ViT-L/16: 6 blocks, batch 64."""
    return forward_pass(timm.create_model("vit_large_patch16_224", depth=6), x=normal(64, 3, 224, 224))


def llama_config(layers: int) -> LlamaConfig:
    """Llama 3 8B's widths."""
    widths = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
    return LlamaConfig(num_hidden_layers=layers, num_attention_heads=32, num_key_value_heads=8, **widths)


def llama() -> Workload:
    """Llama 8B: 3 layers and no head, 4096 tokens."""
    return forward_pass(
        LlamaModel(llama_config(3)), input_ids=torch.randint(1000, (1, 4096)), use_cache=False
    )


def generate() -> Workload:
    """All of Llama 8B: one token at batch 1, with a static cache, replayed from a CUDA graph."""
    prompt = torch.randint(1000, (1, PROMPT))

    def prepare(model: nn.Module, call: Any) -> Step:
        cache = StaticCache(model.config, max_cache_len=CACHE)
        model(prompt, past_key_values=cache, logits_to_keep=1)
        token = prompt[:, :1].clone()
        return captured(lambda: call(token, past_key_values=cache).logits)

    return AutoModelForCausalLM.from_config(llama_config(32), dtype=torch.bfloat16), prepare


def captured(step: Step) -> Step:
    """`step` as a CUDA graph."""
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step()

    def replay(_owner_of_inputs: Step) -> Tensor:
        graph.replay()
        return output

    # A graph holds only addresses: the tensors that it reads must outlive it.
    return functools.partial(replay, step)


WORKLOADS = {make.__name__: make for make in (flux, sd3, wan, wan4, vit, llama, generate)}


def build(name: str) -> Workload:
    """A workload on the GPU, in bf16. Every process gets the same weights and inputs."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, prepare = WORKLOADS[name]()
    return nn.Module.to(model, "cuda", torch.bfloat16).eval().requires_grad_(False), prepare
