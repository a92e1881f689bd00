"""The models that models.py times. They have full width, few layers and random weights."""

import functools
from collections.abc import Callable
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor, nn

PROMPT = 512
CACHE = 1024

Step = Callable[[], Tensor]
Workload = tuple[nn.Module, Callable[[nn.Module, Any], Step]]
"""A model, and what makes one step from a version of it and the function that calls that version."""


def normal(*shape: int) -> Tensor:
    """A model input."""
    return torch.randn(shape, dtype=torch.bfloat16)


def positions(*sizes: int) -> Tensor:
    """Each point of a grid, as a row."""
    return torch.cartesian_prod(*map(torch.arange, sizes)).float()


def text_mask(length: int, words: int) -> Tensor:
    """One prompt, padded to a length."""
    return (torch.arange(length) < words)[None]


def numbers(*values: float) -> Tensor:
    """A timestep or a guidance for each sample."""
    return torch.tensor(values, dtype=torch.float32)


def forward_pass(model: nn.Module, **inputs: Any) -> Workload:
    """A workload whose step is one call."""

    def step(call: Any) -> Tensor:
        output = call(**inputs)
        return output if isinstance(output, Tensor) else output[0]  # type: ignore[no-any-return]

    return model, lambda _, call: functools.partial(step, call)


def from_transformers(kind: str, **sizes: Any) -> Any:
    """A model without its head."""
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))


def from_timm(name: str, batch: int, side: int, **sizes: Any) -> Workload:
    """An image model on a batch of squares."""
    import timm

    torch.set_default_dtype(torch.float32)  # in bf16, its truncated normal weights have huge outliers
    return forward_pass(timm.create_model(name, **sizes).bfloat16(), x=normal(batch, 3, side, side))


def prefill(kind: str, layers: int, **sizes: Any) -> Workload:
    """A language model on 4096 tokens."""
    tokens = {"vocab_size": 1024, "pad_token_id": 0, "eos_token_id": 1}
    model = from_transformers(kind, num_hidden_layers=layers, **tokens, **sizes)
    return forward_pass(model, input_ids=torch.randint(3, 1000, (1, 4096)), use_cache=False)


def flux_pass(model: nn.Module) -> Workload:
    """FLUX.1's inputs for a square of 1024 pixels."""
    return forward_pass(
        model,
        hidden_states=normal(1, 4096, 64),
        encoder_hidden_states=normal(1, 512, 4096),
        pooled_projections=normal(1, 768),
        timestep=numbers(0.5),
        img_ids=positions(1, 64, 64),
        txt_ids=torch.zeros(512, 3),
    )


def flux() -> Workload:
    """FLUX.1: 2 double and 4 single blocks, 4096 + 512 tokens."""
    return flux_pass(diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=4))


def flux_lora() -> Workload:
    """FLUX.1 with a rank-32 LoRA: 2 double and 2 single blocks, 4096 + 512 tokens."""
    from peft import LoraConfig

    model = diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=2)
    layers = r"to_[qkv]|to_out\.0|add_[qkv]_proj|to_add_out|net\.0\.proj|net\.2|proj_mlp|proj_out"
    model.add_adapter(LoraConfig(r=32, lora_alpha=32, target_modules=rf".*blocks.*\.({layers})"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.02)
    return flux_pass(model)


def flux2() -> Workload:
    """FLUX.2: 1 double and 3 single blocks, 4096 + 512 tokens."""
    return forward_pass(
        diffusers.Flux2Transformer2DModel(num_layers=1, num_single_layers=3),
        hidden_states=normal(1, 4096, 128),
        encoder_hidden_states=normal(1, 512, 15360),
        timestep=numbers(0.5),
        guidance=numbers(0.4),
        img_ids=positions(1, 64, 64, 1),
        txt_ids=positions(1, 1, 1, 512),
    )


def qwen_image() -> Workload:
    """Qwen-Image: 3 blocks, 4096 + 128 tokens, a padded prompt."""
    return forward_pass(
        diffusers.QwenImageTransformer2DModel(num_layers=3),
        hidden_states=normal(1, 4096, 64),
        encoder_hidden_states=normal(1, 128, 3584),
        encoder_hidden_states_mask=text_mask(128, 96),
        timestep=numbers(0.5),
        img_shapes=[[(1, 64, 64)]],
    )


def sd3() -> Workload:
    """SD3.5 large: 3 blocks, batch 2, 4096 + 333 tokens."""
    model = diffusers.SD3Transformer2DModel(
        num_layers=3, num_attention_heads=38, caption_projection_dim=2432, qk_norm="rms_norm"
    )
    return forward_pass(
        model,
        hidden_states=normal(2, 16, 128, 128),
        encoder_hidden_states=normal(2, 333, 4096),
        pooled_projections=normal(2, 2048),
        timestep=numbers(500, 500),
    )


def sdxl() -> Workload:
    """SDXL: 4 blocks where it has 10, batch 2, 1024 x 1024 pixels."""
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 4),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    return forward_pass(
        model,
        sample=normal(2, 4, 128, 128),
        timestep=numbers(500, 500),
        encoder_hidden_states=normal(2, 77, 2048),
        added_cond_kwargs={"text_embeds": normal(2, 1280), "time_ids": normal(2, 6)},
    )


def wan(batch: int = 1) -> Workload:
    """Wan2.1 1.3B: 2 blocks, 32760 tokens."""
    return forward_pass(
        diffusers.WanTransformer3DModel(num_layers=2, num_attention_heads=12, ffn_dim=8960),
        hidden_states=normal(batch, 16, 21, 60, 104),
        encoder_hidden_states=normal(batch, 512, 4096),
        timestep=torch.tensor([500] * batch),
    )


def wan4() -> Workload:
    """Wan2.1 1.3B as above, at batch 4."""
    return wan(4)


def hunyuan() -> Workload:
    """HunyuanVideo: 1 double and 2 single blocks, 18360 + 256 tokens, a padded prompt."""
    return forward_pass(
        diffusers.HunyuanVideoTransformer3DModel(num_layers=1, num_single_layers=2, num_refiner_layers=1),
        hidden_states=normal(1, 16, 9, 68, 120),
        encoder_hidden_states=normal(1, 256, 4096),
        encoder_attention_mask=text_mask(256, 64),
        pooled_projections=normal(1, 768),
        timestep=numbers(500),
        guidance=numbers(0.6).bfloat16(),
    )


def ltx2() -> Workload:
    """LTX-2: 2 blocks, 6144 video, 126 audio and 1024 text tokens."""
    return forward_pass(
        diffusers.LTX2VideoTransformer3DModel(num_layers=2, rope_type="split"),
        hidden_states=normal(1, 6144, 128),
        audio_hidden_states=normal(1, 126, 128),
        encoder_hidden_states=normal(1, 1024, 3840),
        audio_encoder_hidden_states=normal(1, 1024, 3840),
        encoder_attention_mask=text_mask(1024, 1024).long(),
        audio_encoder_attention_mask=text_mask(1024, 1024).long(),
        timestep=numbers(500),
        num_frames=16,
        height=16,
        width=24,
        audio_num_frames=126,
    )


def vit() -> Workload:
    """ViT-L/16: 6 blocks, batch 64."""
    return from_timm("vit_large_patch16_224", 64, 224, depth=6)


LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}


def llama() -> Workload:
    """Llama 8B: 3 layers and no head, 4096 tokens."""
    return prefill("llama", 3, **LLAMA)


def gemma3() -> Workload:
    """Gemma 3 12B: 4 layers and no head, 4096 tokens."""
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256}
    return prefill("gemma3_text", 4, hidden_size=3840, intermediate_size=15360, sliding_window=1024, **heads)


def cogvideox() -> Workload:
    """CogVideoX 2B: 3 blocks, 17550 + 226 tokens."""
    return forward_pass(
        diffusers.CogVideoXTransformer3DModel(num_layers=3),
        hidden_states=normal(1, 13, 16, 60, 90),
        encoder_hidden_states=normal(1, 226, 4096),
        timestep=numbers(500),
    )


def pixart() -> Workload:
    """PixArt-Sigma: 8 blocks, batch 2, 4096 tokens, a padded prompt."""
    model = diffusers.PixArtTransformer2DModel(
        num_layers=8, caption_channels=4096, use_additional_conditions=False
    )
    return forward_pass(
        model,
        hidden_states=normal(2, 4, 128, 128),
        encoder_hidden_states=normal(2, 300, 4096),
        encoder_attention_mask=text_mask(300, 60).repeat(2, 1),
        timestep=numbers(500, 500),
        added_cond_kwargs={"resolution": None, "aspect_ratio": None},
    )


def phi3() -> Workload:
    """Phi-3 mini: 4 layers and no head, 4096 tokens."""
    return prefill("phi3", 4)


def whisper() -> Workload:
    """Whisper large's encoder: 6 layers, batch 8."""
    sizes = {"d_model": 1280, "encoder_attention_heads": 20, "decoder_attention_heads": 20}
    model = from_transformers("whisper", encoder_layers=6, decoder_layers=0, encoder_ffn_dim=5120, **sizes)
    return forward_pass(model.encoder, input_features=normal(8, 80, 3000))


def eva02() -> Workload:
    """EVA-02 L/14: 6 blocks, batch 16, 448 x 448 pixels."""
    return from_timm("eva02_large_patch14_448", 16, 448, depth=6)


def auraflow() -> Workload:
    """AuraFlow: 1 double and 3 single blocks, 4096 + 256 tokens."""
    model = diffusers.AuraFlowTransformer2DModel(
        num_mmdit_layers=1, num_single_dit_layers=3, pos_embed_max_size=9216
    )
    return forward_pass(
        model,
        hidden_states=normal(1, 4, 128, 128),
        encoder_hidden_states=normal(1, 256, 2048),
        timestep=numbers(0.5).bfloat16(),
    )


def cogview4() -> Workload:
    """CogView4: 3 blocks, 4096 + 128 tokens."""
    return forward_pass(
        diffusers.CogView4Transformer2DModel(num_layers=3, attention_head_dim=128, num_attention_heads=32),
        hidden_states=normal(1, 16, 128, 128),
        encoder_hidden_states=normal(1, 128, 4096),
        timestep=numbers(500),
        original_size=numbers(1024, 1024)[None],
        target_size=numbers(1024, 1024)[None],
        crop_coords=numbers(0, 0)[None],
    )


def olmo2() -> Workload:
    """OLMo 2 7B: 3 layers and no head, 4096 tokens."""
    return prefill("olmo2", 3)


def bert() -> Workload:
    """BERT large: 6 layers, 32 texts of 512 tokens."""
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    model = from_transformers("bert", num_hidden_layers=6, **sizes)
    return forward_pass(model, input_ids=torch.randint(3, 1000, (32, 512)))


def siglip() -> Workload:
    """SigLIP So400m/14: 6 blocks, batch 16, 384 x 384 pixels."""
    return from_timm("vit_so400m_patch14_siglip_384", 16, 384, depth=6)


def generate() -> Workload:
    """All of Llama 8B: one token at batch 1, with a static cache, replayed from a CUDA graph."""
    prompt = torch.randint(1000, (1, PROMPT))

    def prepare(model: nn.Module, call: Any) -> Step:
        cache = transformers.StaticCache(model.config, max_cache_len=CACHE)
        model(prompt, past_key_values=cache, logits_to_keep=1)
        token = prompt[:, :1].clone()
        return replayed(lambda: call(token, past_key_values=cache).logits)

    config = transformers.LlamaConfig(num_hidden_layers=32, vocab_size=128256, **LLAMA)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), prepare


def replayed(step: Step) -> Step:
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


GROUPS = {
    "common": (flux, sd3, wan, vit, llama),
    "recent": (qwen_image, flux2, hunyuan, ltx2, sdxl, gemma3, flux_lora),
    # No rewrite was written with these in view.
    "untuned": (cogvideox, pixart, phi3, whisper, eva02, auraflow, cogview4, olmo2, bert, siglip),
    "large": (wan4, generate),
}
WORKLOADS = {make.__name__: make for group in GROUPS.values() for make in group}


def build(name: str, device: str = "cuda") -> Workload:
    """A workload in bf16. Every process gets the same weights and inputs."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device(device):
            model, prepare = WORKLOADS[name]()
    finally:
        torch.set_default_dtype(torch.float32)
    return nn.Module.to(model, device).eval().requires_grad_(False), prepare
