"""Tiny models with random weights. Each function gives a model and its keyword inputs."""

import pytest
import torch


def needs(*architectures):
    """Skips a test where transformers is too old to have these."""
    from transformers import CONFIG_MAPPING

    absent = not all(name in CONFIG_MAPPING for name in architectures)
    return pytest.mark.skipif(absent, reason="this version of transformers lacks the model")


def _language(architecture, **config):
    import transformers

    config = transformers.AutoConfig.for_model(
        architecture, vocab_size=96, bos_token_id=1, eos_token_id=2, **config
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    return model.eval(), {"input_ids": torch.randint(3, 96, (2, 24))}


_DECODER = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
}


def llama(**config):
    return _language("llama", **_DECODER, **config)


def qwen3():
    return _language("qwen3", **_DECODER)


def gemma2():
    return _language(
        "gemma2", **_DECODER, attn_logit_softcapping=0.02, sliding_window=8, attn_implementation="eager"
    )


def gemma3():
    return _language("gemma3_text", **_DECODER, sliding_window=8)


def mamba():
    return _language("mamba", hidden_size=64, num_hidden_layers=1)


def gpt_oss():
    return _language("gpt_oss", **_DECODER, num_local_experts=2, num_experts_per_tok=2, sliding_window=8)


def deepseek_v32(**config):
    """Each query sees only the four keys that an indexer picks."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "q_lora_rank": 32, "kv_lora_rank": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "index_n_heads": 2}
    return _language("deepseek_v32", num_hidden_layers=1, index_topk=4, **sizes, **heads, **config)


def deepseek_v4():
    """It extends its mask with additive entries."""
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "q_lora_rank": 32, "o_lora_rank": 8}
    heads = {"num_attention_heads": 8, "head_dim": 64, "index_n_heads": 2}
    layers = {"num_hidden_layers": 1, "layer_types": ["compressed_sparse_attention"], "n_routed_experts": 8}
    return _language("deepseek_v4", **sizes, **heads, **layers)


def gpt2():
    return _language("gpt2", n_embd=128, n_layer=2, n_head=2, n_positions=64)


def falcon(**config):
    return _language(
        "falcon", hidden_size=128, num_hidden_layers=2, num_attention_heads=2, bias=True, **config
    )


def t5():
    import transformers

    config = transformers.T5Config(vocab_size=96, d_model=128, d_ff=256, num_layers=1, num_heads=2)
    tokens = torch.randint(3, 96, (2, 24))
    return transformers.T5ForConditionalGeneration(config).eval(), {
        "input_ids": tokens,
        "decoder_input_ids": tokens[:, :9],
    }


def vit():
    import timm

    model = timm.create_model("vit_tiny_patch16_224", img_size=64, depth=2, num_classes=10)
    return model.eval(), {"x": torch.randn(2, 3, 64, 64)}


def flux():
    import diffusers

    model = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=64,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(16, 24, 24),
    )
    return model.eval(), {
        "hidden_states": torch.randn(1, 36, 16),
        "encoder_hidden_states": torch.randn(1, 20, 32),
        "pooled_projections": torch.randn(1, 32),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.randint(6, (36, 3)).float(),
        "txt_ids": torch.zeros(20, 3),
    }


def sd3():
    import diffusers

    model = diffusers.SD3Transformer2DModel(
        sample_size=12,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        num_attention_heads=2,
        joint_attention_dim=32,
        caption_projection_dim=128,
        pooled_projection_dim=32,
        pos_embed_max_size=8,
        qk_norm="rms_norm",
    )
    return model.eval(), {
        "hidden_states": torch.randn(2, 4, 12, 12),
        "encoder_hidden_states": torch.randn(2, 13, 32),
        "pooled_projections": torch.randn(2, 32),
        "timestep": torch.tensor([500.0, 500.0]),
    }


def qwen_image():
    import diffusers

    model = diffusers.QwenImageTransformer2DModel(num_layers=1, num_attention_heads=1, joint_attention_dim=32)
    return model.eval(), {
        "hidden_states": torch.randn(1, 16, 64),
        "encoder_hidden_states": torch.randn(1, 8, 32),
        "img_shapes": [[(1, 4, 4)]],
        "timestep": torch.tensor([0.5]),
    }


def wan():
    import diffusers

    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=64,
        in_channels=4,
        out_channels=4,
        text_dim=32,
        freq_dim=32,
        ffn_dim=256,
        num_layers=1,
        rope_max_seq_len=32,
    )
    return model.eval(), {
        "hidden_states": torch.randn(1, 4, 3, 8, 8),
        "encoder_hidden_states": torch.randn(1, 20, 32),
        "timestep": torch.tensor([500]),
    }


def flux_pipeline():
    """Has no text encoder or VAE: it takes embeddings and gives latents."""
    import diffusers

    absent = dict.fromkeys(("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    pipeline = diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(), transformer=flux()[0], **absent
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline, {
        "prompt_embeds": torch.randn(1, 20, 32),
        "pooled_prompt_embeds": torch.randn(1, 32),
        "latents": torch.randn(1, 36, 16),
        "height": 96,
        "width": 96,
        "num_inference_steps": 2,
        "output_type": "latent",
    }


def place(made, device, dtype):
    """A model and its inputs on a device, in a type."""
    model, inputs = made

    def move(value):
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(device, dtype if value.is_floating_point() else None)

    return model.to(device, dtype), {name: move(value) for name, value in inputs.items()}


@torch.no_grad()
def run(model, inputs):
    """The model's main output."""
    output = model(**inputs)
    return output if isinstance(output, torch.Tensor) else output[0]
