"""GGUF files that the gguf package writes."""

import gguf
import numpy as np
import pytest
import tiny
import torch
from measures import error
from test_foreign_checkpoint import original_sd3
from torch import nn

import narrowbit as nb

TYPES = gguf.GGMLQuantizationType


def write(path, architecture, tensors, per_file=0, **fields):
    """Each tensor is its bytes or floats, and its type."""
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=per_file)
    for key, value in fields.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return path


def stored(tensor, kind):
    """The tensor in a type, and the values that it then has."""
    data = gguf.quantize(tensor.detach().numpy(), kind)
    return (data, kind), torch.from_numpy(gguf.dequantize(data, kind)).reshape(tensor.shape)


def random_blocks(kind, rows, columns):
    """For types that the package cannot write. The two bytes of each f16 scale keep it small and finite."""
    block, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(256, size=(rows, columns // block, size), dtype=np.uint8)
    data[..., [-1] if kind == TYPES.Q6_K else [1, 3]] = 20
    data = data.reshape(rows, -1)
    return (data, kind), torch.from_numpy(gguf.dequantize(data, kind))


COUNTERPARTS = {
    "Q8_0": "int8_group", "Q5_0": "int8_group", "Q4_0": "int4_group", "Q4_1": "uint4_group",
    "Q4_K": "uint4_group", "MXFP4": "mxfp4",
}  # fmt: skip


@pytest.mark.parametrize(("kind", "format"), COUNTERPARTS.items())
def test_types_with_a_counterpart_keep_their_values(kind, format, native, tmp_path):
    if kind == "Q4_K":
        data, values = random_blocks(TYPES[kind], 48, 256)
    else:
        data, values = stored(torch.randn(48, 256), TYPES[kind])
    model, x = (
        nn.Sequential(nn.Linear(256, 48, bias=False)).to(native.device, native.dtype),
        native.normal(5, 256),
    )
    nb.load(model, write(tmp_path / "a.gguf", "flux", {"0.weight": data}))
    assert model[0].format == format
    assert ("with the same values from Q5_0" in model.narrowbit_report.entries[0].detail) == (kind == "Q5_0")
    assert torch.equal(model[0].quantized.dequantize().cpu(), values)
    assert error(model(x).cpu(), x.cpu().float() @ values.T) < native.tolerance


@pytest.mark.parametrize("kind", ["Q6_K", "Q5_K", "IQ4_NL"])
def test_other_types_are_widened_and_reported(kind, tmp_path):
    data, values = random_blocks(TYPES[kind], 8, 256)
    model = nn.Sequential(nn.Linear(256, 8, bias=False))
    with pytest.warns(UserWarning, match=f"are {kind}, .* int8_group:32, rounded again"):
        nb.load(model, write(tmp_path / "a.gguf", "flux", {"0.weight": data}))
    assert error(model[0].quantized.dequantize(), values) < 0.006
    (entry,), report = model.narrowbit_report.converted, model.narrowbit_report
    assert entry.detail == f"int8_group:32 weights, float inputs, rounded again from {kind}"
    assert (report.converted_share, report.bytes_before) == (1, values.nbytes) and kind in repr(report)


def test_a_model_that_is_split_over_files(tmp_path):
    layers = {f"{name}.weight": stored(torch.randn(8, 32), TYPES.Q8_0) for name in range(3)}
    write(tmp_path / "a.gguf", "flux", {name: data for name, (data, _) in layers.items()}, per_file=2)
    for path in (tmp_path, last := tmp_path / "a-00002-of-00002.gguf"):
        nb.load(model := nn.Sequential(*(nn.Linear(32, 8, bias=False) for _ in layers)), path)
        assert all(model.get_submodule(name[0]).weight.equal(each) for name, (_, each) in layers.items())
    last.unlink()
    with pytest.raises(FileNotFoundError, match=last.name):
        nb.load(model, tmp_path)


def write_language_model(path, model, architecture, kind=TYPES.Q8_0):
    """Stores the model as llama.cpp's converter does, and gives it the values that the file has."""
    config, tensors = model.config, {}
    arch = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        parts = {name: parameter.data}
        if "experts" in name:
            roles = ("gate", "up") if "gate_up" in name else ("down",)
            block = name.split(".")[2]
            parts = {
                f"blk.{block}.ffn_{role}_exps.weight": each
                for role, each in zip(roles, parameter.data.chunk(len(roles), 1), strict=True)
            }
        for part, values in parts.items():
            (data, used), rounded = stored(
                values.contiguous(), kind if values.ndim > 1 and "gate.w" not in name else TYPES.F32
            )
            values.copy_(rounded)
            if architecture == "gemma3" and name.endswith("norm.weight"):
                data = data + 1
            if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
                data = (
                    data.reshape(-1, 2, config.head_dim // 2, data.shape[1])
                    .swapaxes(1, 2)
                    .reshape(data.shape)
                )
            tensors[names.get_name(part, (".weight", ".bias")) or part] = data, used
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).numpy(), TYPES.F32
    sizes = {
        "context_length": config.max_position_embeddings, "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size, "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim, "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rope["rope_theta"]),
    }  # fmt: skip
    if hasattr(config, "num_experts_per_tok"):
        experts = model.model.layers[0].mlp.experts.down_proj.shape
        sizes |= {"expert_count": experts[0], "expert_used_count": config.num_experts_per_tok}
        sizes["expert_feed_forward_length"] = experts[2]
    if architecture == "gemma3":
        sizes |= {"attention.sliding_window": config.sliding_window}
        sizes |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    fields = {f"{architecture}.{key}": value for key, value in sizes.items()}
    tokenizer = {
        "tokenizer.ggml.eos_token_id": config.eos_token_id,
        "tokenizer.ggml.tokens": ["<end_of_turn>", "a"],
    }
    return write(path, architecture, tensors, **fields, **tokenizer)


LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}


@pytest.mark.parametrize(
    ("architecture", "kind", "options"),
    [
        ("llama", "llama", {"tie_word_embeddings": True}),
        ("llama", "llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 8192}}),
        ("llama", "mixtral", {"num_local_experts": 3}),
        ("qwen2", "qwen2", {}),
        ("qwen3", "qwen3", {}),
        (
            "qwen3moe",
            "qwen3_moe",
            {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
        ),
    ],
)
def test_a_language_model_is_built_from_the_file_alone(architecture, kind, options, tmp_path):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=96, num_hidden_layers=1, head_dim=32, eos_token_id=2, initializer_range=0.1,
        max_position_embeddings=32768, **sizes, **options,
    )  # fmt: skip
    model, inputs = transformers.AutoModelForCausalLM.from_config(config).eval(), tiny.llama()[1]
    write_language_model(tmp_path / "a.gguf", model, architecture)
    loaded = nb.from_pretrained(tmp_path, dtype=torch.float32)
    assert type(loaded) is type(model) and loaded.model.layers[0].self_attn.q_proj.format == "int8_group"
    if hasattr(config, "num_experts_per_tok"):
        assert loaded.model.layers[0].mlp.experts.quantized()["gate_up"].format == "int8_group"
    assert error(tiny.run(loaded, inputs), tiny.run(model, inputs)) < 1e-5
    assert loaded.config.dtype == torch.float32 and loaded.name_or_path == str(tmp_path)
    assert [each.name for each in loaded.narrowbit_report.left if "floats now" in each.detail] == [
        "model.embed_tokens.weight"
    ]
    nb.load(model, (tmp_path / "a.gguf").rename(tmp_path / "sha256-0"))
    assert torch.equal(tiny.run(model, inputs), tiny.run(loaded, inputs))
    torch.testing.assert_close(loaded.model.rotary_emb.inv_freq, model.model.rotary_emb.inv_freq)
    loaded.save_pretrained(tmp_path / "ours")
    assert torch.equal(
        tiny.run(type(model).from_pretrained(tmp_path / "ours"), inputs), tiny.run(loaded, inputs)
    )


@pytest.mark.parametrize(("depth", "scalar"), [(7, 32), (62, 16)])
def test_gemma_has_its_norms_windows_and_scale(depth, scalar, tmp_path):
    import transformers

    rope = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    config = transformers.Gemma3TextConfig(
        vocab_size=96, hidden_size=32, intermediate_size=32, num_hidden_layers=depth, num_attention_heads=2,
        num_key_value_heads=1, head_dim=32, sliding_window=4, query_pre_attn_scalar=scalar,
        rope_parameters=rope,
    )  # fmt: skip
    model, inputs = transformers.Gemma3ForCausalLM(config).eval(), tiny.llama()[1]
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.normal_(0, 0.2)
    path = write_language_model(tmp_path / "a.gguf", model, "gemma3")
    expected = tiny.run(model, inputs)
    loaded = nb.from_pretrained(path, dtype=torch.float32)
    assert error(tiny.run(loaded, inputs), expected) < 1e-4
    assert loaded.generation_config.eos_token_id == [0, 1]
    nb.load(model, path)
    assert torch.equal(tiny.run(model, inputs), tiny.run(loaded, inputs))
    transformers.Gemma3Config(
        text_config=config, architectures=["Gemma3ForConditionalGeneration"]
    ).save_pretrained(tmp_path)
    assert type(nb.from_pretrained(path)) is type(model)


def test_a_denoiser_under_its_original_names(tmp_path):
    from diffusers.loaders.single_file_utils import convert_sd3_transformer_checkpoint_to_diffusers

    model, inputs = tiny.sd3()
    model = type(model).from_config(model.config, num_layers=1, qk_norm=None).eval()
    floats, tensors = original_sd3(), {}
    for name, each in floats.items():
        tensors[name], floats[name] = stored(each, TYPES.Q4_0 if each.ndim == 2 else TYPES.F32)
    expected = type(model).from_config(model.config).eval()
    expected.load_state_dict(convert_sd3_transformer_checkpoint_to_diffusers(floats))
    nb.load(model, write(tmp_path / "a.gguf", "sd3", tensors))
    assert model.transformer_blocks[0].attn.to_k.format == "int4_group"
    assert error(tiny.run(model, inputs), tiny.run(expected, inputs)) < 1e-5


def test_a_pipeline_takes_its_denoisers_file(tmp_path):
    pipeline, _ = tiny.flux_pipeline()
    tensors = {
        name: stored(each, TYPES.Q8_0 if "to_q.weight" in name else TYPES.F32)[0]
        for name, each in pipeline.transformer.state_dict().items()
    }
    nb.load(pipeline, write(tmp_path / "a.gguf", "flux", tensors))
    assert len(pipeline.transformer.narrowbit_report.converted) == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_empty_model_keeps_its_type(dtype, tmp_path):
    kinds = {"0": TYPES.F16, "1": TYPES.Q8_0, "2": TYPES.F32}
    tensors = {f"{name}.weight": stored(torch.randn(32, 32), kind)[0] for name, kind in kinds.items()}
    model = nn.Sequential(*(nn.Linear(32, 32, False, "meta", dtype) for _ in kinds))
    nb.load(model, write(tmp_path / "a.gguf", "flux", tensors))
    assert model(torch.ones(1, 32, dtype=dtype)).dtype == dtype


@pytest.mark.parametrize(
    "change", [{"rms_norm_eps": 1e-3}, {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}]
)
def test_a_file_is_compared_with_the_model_and_the_configuration_beside_it(change, tmp_path):
    (model, _), (other, _) = tiny.llama(), tiny.llama(**change)
    path = write_language_model(tmp_path / "a.gguf", model, "llama")
    with pytest.raises(ValueError, match=f"another model: {next(iter(change))}"):
        nb.load(other, path)
    other.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"beside it is another model's: {next(iter(change))}"):
        nb.from_pretrained(path)
    model.save_pretrained(tmp_path)
    assert nb.from_pretrained(path).config.rope_parameters == model.config.rope_parameters


def test_a_bad_file_is_named(tmp_path):
    path = write_language_model(tmp_path / "a.gguf", tiny.llama()[0], "llama")
    whole = path.read_bytes()
    for data, message in (
        (whole[:-100], "truncated or damaged: at output.weight"),
        (whole[:100], "truncated"),
        (b"text", "damaged"),
        (whole.replace(b"llama", b"bloom"), "architecture is 'bloom'"),
    ):
        path.write_bytes(data)
        with pytest.raises(ValueError, match=rf"a\.gguf, read in the GGUF layout: .*{message}"):
            nb.from_pretrained(path)
    path.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match="git lfs pull"):
        nb.from_pretrained(path)
