"""Mixtures of experts, in our layout and in other tools'."""

import json

import pytest
import safetensors.torch
import tiny
import torch
from measures import error

import narrowbit as nb


def qwen3_moe(inner=32):
    import transformers

    sizes = {"hidden_size": 256, "moe_intermediate_size": inner, "num_experts": 12, "num_experts_per_tok": 2}
    config = transformers.Qwen3MoeConfig(
        vocab_size=96, num_hidden_layers=1, num_attention_heads=4, initializer_range=0.1, **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval(), tiny.llama()[1]


def gpt_oss():
    model, inputs = tiny.gpt_oss()
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_(0, 0.1)
    return model, inputs


def experts_of(model):
    return model.model.layers[0].mlp.experts


@pytest.mark.parametrize(("make", "format"), [(qwen3_moe, "auto"), (gpt_oss, "uint4_group:32")])
def test_experts_load_with_the_config_and_round_trip(make, format, native, tmp_path):
    original, inputs = tiny.place(make(), native.device, torch.bfloat16)
    original.save_pretrained(tmp_path)
    load, where = type(original).from_pretrained, {"device_map": native.device}
    original = load(tmp_path, **where)
    report = nb.optimize(original, weight_format=format, capture=False)
    assert isinstance(experts_of(original), nb.QuantizedExperts)
    model = load(
        tmp_path, quantization_config=nb.NarrowbitConfig(weight_format=format, capture=False), **where
    )
    assert model.narrowbit_report.converted == report.converted

    model.save_pretrained(tmp_path, max_shard_size="200KB")
    loaded, information = load(tmp_path, output_loading_info=True, **where)
    assert not any(information.values())
    nb.optimize(loaded, capture=False)
    built, other = (
        nb.from_pretrained(tmp_path, native.device, capture=False),
        tiny.place(make(), native.device, torch.bfloat16)[0],
    )
    nb.optimize(other, weight_format="int4_group")
    nb.load(other, tmp_path, capture=False)
    for each in (model, loaded, built):
        assert torch.equal(tiny.run(each, inputs), tiny.run(original, inputs))
    torch.testing.assert_close(other.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_experts_are_converted_as_each_module_arrives(tmp_path, monkeypatch):
    from narrowbit.integrations.arrival import FloatArrival

    model, _ = gpt_oss()
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(FloatArrival, "finish", lambda _: None)
    model = type(model).from_pretrained(tmp_path, quantization_config=nb.NarrowbitConfig())
    assert isinstance(experts_of(model), nb.QuantizedExperts)


def test_another_models_experts_are_named(tmp_path):
    nb.optimize(model := qwen3_moe()[0])
    nb.save(model, tmp_path)
    with pytest.raises(ValueError, match=r"experts.gate_up_proj has shape \[12, 64, 256\]"):
        nb.load(qwen3_moe(64)[0], tmp_path, check_config=False)


def as_scaled(weight, format):
    codes = nb.quantize(weight, format)
    extra = {"weight_scale_2": codes.tensor_scale.reshape(())} if format == "nvfp4" else {}
    return {"weight": codes.data, "weight_scale": codes.scales, **extra}, codes.dequantize()


def as_gptq(weight, format):
    rows, columns = weight.shape
    words = torch.randint(-(2**31), 2**31, (columns // 8, rows), dtype=torch.int32)
    scales, groups = (
        torch.rand(columns // 32, rows).half() / 32,
        torch.arange(columns, dtype=torch.int32) // 32,
    )
    groups = groups[torch.randperm(columns)] if format == "reordered" else groups
    codes = (words[:, None] >> torch.arange(0, 32, 4)[:, None] & 15).flatten(0, 1)
    zeros = torch.full((columns // 32, rows // 8), 0x66666666, dtype=torch.int32)
    parts = {"qweight": words, "qzeros": zeros, "scales": scales, "g_idx": groups, "bias": torch.zeros(rows)}
    return parts, ((codes - 7) * scales.float()[groups]).T.contiguous()


@pytest.mark.filterwarnings("ignore:.*columns in an order of their own")
@pytest.mark.parametrize(
    ("write", "stored", "inner", "format"),
    [
        (as_scaled, "fp8_block", 128, "fp8_block"),
        (as_scaled, "fp8_block", 32, "fp8_group"),
        (as_scaled, "fp8_tensor", 32, "fp8_row"),
        (as_scaled, "nvfp4", 32, "nvfp4"),
        (as_gptq, "in order", 32, "uint4_group"),
        (as_gptq, "reordered", 32, "int8_group"),
    ],
)
def test_experts_that_are_stored_one_by_one_are_joined(write, stored, inner, format, native, tmp_path):
    model, _ = qwen3_moe(inner)
    model.save_pretrained(tmp_path)
    floats = safetensors.torch.load((path := tmp_path / "model.safetensors").read_bytes())
    tensors = dict(floats)
    for name in [name for name in floats if ".experts." in name]:
        parts, floats[name] = write(tensors.pop(name), stored)
        tensors |= {name.removesuffix("weight") + part: each for part, each in parts.items()}
    safetensors.torch.save_file(floats, path)
    expected = experts_of(type(model).from_pretrained(tmp_path))
    safetensors.torch.save_file(tensors, tmp_path / "codes.safetensors")
    if write is as_gptq:
        (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))

    loaded = experts_of(nb.from_pretrained(tmp_path / "codes.safetensors", native.device, dtype=native.dtype))
    stacks, allowed = loaded.quantized(), 6e-3 if stored == "reordered" else 0
    assert stacks["gate_up"].format == format
    assert error(stacks["gate_up"].dequantize().cpu(), expected.gate_up_proj) <= allowed
    assert error(stacks["down"].dequantize().cpu(), expected.down_proj) <= allowed
    inputs = native.normal(9, 256), torch.randint(12, (9, 2), device=native.device), native.normal(9, 2)
    wanted = expected(inputs[0].float().cpu(), inputs[1].cpu(), inputs[2].float().cpu())
    assert error(loaded(*inputs).cpu(), wanted) < 2 * (allowed + native.tolerance)


def test_gpt_oss_as_transformers_decodes_it(native, tmp_path):
    import transformers
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, inputs = gpt_oss()
    state = model.state_dict()
    for name in [name for name in state if name.endswith("_proj")]:
        experts, columns, rows = state[name].shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 122, blocks.shape[:3], dtype=torch.uint8)
        state.pop(name).copy_(convert_moe_packed_tensors(blocks, scales))
        state |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    model.config.quantization_config = transformers.Mxfp4Config()
    model.save_pretrained(tmp_path, state_dict=state)
    loaded = nb.from_pretrained(tmp_path, native.device, dtype=native.dtype, capture=False)
    assert experts_of(loaded).quantized()["gate_up"].format == "mxfp4"
    found = tiny.run(loaded, {name: native.put(each) for name, each in inputs.items()})
    assert error(found.cpu(), tiny.run(model, inputs)) < 4 * native.tolerance
