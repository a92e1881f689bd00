"""Other tools' checkpoints. checkpoints/README.md says which tool wrote each kept file."""

import copy
import json
import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import safetensors.torch
import tiny
import torch
from measures import bits, error, mutants
from torch import nn

import narrowbit as nb
from narrowbit.layers import weight as weights

KEPT = Path(__file__).with_name("checkpoints")
E4M3 = torch.float8_e4m3fn


def load_layer(folder, tensors, shape, config=None, **options):
    safetensors.torch.save_file(
        {f"0.{name}": each.clone() for name, each in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(
        json.dumps({"quantization_config": config}, indent=1), "utf-8-sig", newline="\r\n"
    )
    nb.load(model := nn.Sequential(nn.Linear(shape[1], shape[0], bias=False)), folder, **options)
    return model[0]


@pytest.mark.parametrize(
    ("format", "name", "shape", "config"),
    [
        ("fp8_row", "weight_scale", (-1, 1), {"quant_method": "fbgemm_fp8"}),
        ("fp8_block", "weight_scale_inv", (2, 5), {"quant_method": "fp8", "weight_block_size": [128, 128]}),
        ("fp8_block", "weight_scale", (2, 1, 5, 1), {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}),
        ("mxfp8", "weight_scale", (-1, 18), {"quant_method": "compressed-tensors"}),
        ("fp8_tensor", "weight_scale", (), None),
        ("fp8_tensor", "scale_weight", (1,), None),
    ],
)
def test_other_layouts_keep_their_bits(format, name, shape, config, tmp_path):
    stored = nb.quantize(torch.randn(200, 576), format)
    layer = load_layer(
        tmp_path, {"weight": stored.data, name: stored.scales.reshape(shape)}, stored.shape, config
    )
    loaded = layer.quantized.unpack()
    assert loaded.format == format
    assert torch.equal(bits(loaded.data), bits(stored.data))
    assert torch.equal(loaded.scales, stored.scales)


def note(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def quark(**weight):
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}}


def group(target, inputs=None):
    weights = {"num_bits": 8, "type": "int", "strategy": "channel"}
    return {"targets": [target], "weights": weights, "input_activations": inputs}


def compressed(*groups):
    return {"quant_method": "compressed-tensors", "config_groups": dict(enumerate(groups))}


CODES = {"weight": torch.ones(6, 4, dtype=torch.int8), "weight_scale": torch.ones(6, 1)}
WORDS = torch.ones(1, 1, dtype=torch.int32).expand(1, 6)
DYNAMIC = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
ONES = {"weight": torch.ones(6, 4).to(E4M3), "weight_scale": torch.ones(6, 1).bfloat16()}


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({**ONES, "weight_scale": torch.tensor([1.0, 2, 4])}, None, "0.weight_scale"),
        ({**ONES, "weight_zero_point": torch.ones(6, 1)}, None, "0.weight_zero_point"),
        ({**ONES, "weight_g_idx": torch.arange(4)}, None, "0.weight_g_idx"),
        ({**CODES, "weight_g_idx": torch.arange(4)}, None, "0.weight_scale have 1 scales in a row"),
        ({**CODES, "weight_zero_point": torch.ones(5, 1)}, None, "0.weight_scale do not fit"),
        ({"qweight": WORDS, "qzeros": WORDS, "scales": torch.ones(1, 6)}, None, "GPTQ or AWQ"),
        ({"qweight": WORDS, "qzeros": WORDS, "scales": torch.ones(1, 6)}, {"quant_method": "gptq"}, "0.q"),
        (ONES, {"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        (ONES, {"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({**ONES, "weight_global_scale": torch.ones(1)}, None, "0.weight_global_scale"),
        ({"weight": ONES["weight"]}, {"quant_method": "fp8"}, "0.weight is .* no scale"),
        ({**ONES, "down_proj_scale_inv": torch.ones(2, 1, 1)}, None, "stored one by one"),
        ({**ONES, "pre_quant_scale": torch.ones(4)}, None, "0.pre_quant_scale"),
        ({**ONES, "input_scale": torch.ones(4)}, None, "0.input_scale"),
        ({**ONES, "input_scale": torch.zeros(1)}, None, "0.input_scale"),
        (
            {**ONES, "input_zero_point": torch.ones(1), "input_scale": torch.ones(1)},
            None,
            "0.input_zero_point",
        ),
        ({**ONES, "comfy_quant": note(format="int8_tensorwise", convrot=True)}, None, "0.weight is rotated"),
        ({**ONES, "comfy_quant": note(format="convrot_w4a4")}, None, "0.weight has .* 'convrot_w4a4'"),
        (ONES, quark(dtype="fp8_e4m3", qscheme="per_channel", ch_axis=1), "ch_axis 1"),
        (ONES, quark(dtype="fp6_e3m2"), "fp6_e3m2"),
        (ONES, {"quant_method": "fbgemm_fp8", "activation_scale_ub": -1}, "input limit -1"),
        (ONES, {"quant_method": "fp8", "activation_scheme": "static"}, "lacks 0.input_scale"),
        (ONES, compressed(group("Linear")), "0.weight holds fp8 codes, but quantization_config says int8"),
        (ONES, compressed(group("1"), group("2", DYNAMIC)), "0.weight is quantized, but is in none"),
        (ONES, compressed(group("re:(")), "has a target"),
        (ONES, {"quant_method": "hqq"}, "quant_method"),
        (ONES, {"quant_method": "fp8", "weight_block_size": [1, 96]}, "weight_block_size"),
    ],
)
def test_what_narrowbit_lacks_is_refused_by_name(tensors, config, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_layer(tmp_path, tensors, (6, 4), config)


@pytest.mark.parametrize(
    ("tensors", "config", "most"),
    [
        ({"input_scale": torch.tensor(0.5)}, None, 224),
        ({"scale_input": torch.tensor(0.5)}, None, 224),
        ({"activation_scale": torch.tensor(0.5)}, {"quant_method": "fp8"}, 224),
        ({"weight": torch.ones(32, 64, dtype=torch.int8), "input_scale": torch.ones(1) * 2}, None, 254),
        ({}, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 112.0}, 112),
    ],
)
def test_stored_input_scales_are_used_and_saved(tensors, config, most, native, tmp_path):
    """An input beyond the calibrated range saturates, as it does in the tool that wrote the file."""
    tensors = {"weight": torch.ones(32, 64).to(E4M3), "weight_scale": torch.ones(32, 1), **tensors}
    x = torch.zeros(2, 3, 64)
    x[..., 0], x[..., 1] = 1024, -28
    layer = load_layer(tmp_path, tensors, (32, 64), config).to(native.device, native.dtype)
    assert layer(native.put(x)).unique().tolist() == [most - 28]
    with pytest.raises(RuntimeError, match="no backward"):
        layer(native.put(x).requires_grad_()).sum().backward()

    nb.save(layer, tmp_path / "ours")
    nb.load(again := nn.Linear(64, 32, bias=False), tmp_path / "ours")
    assert again(x).unique().tolist() == [most - 28]
    nb.load(again, tmp_path / "ours", input_scales="measured")
    assert error(again(x), torch.full((2, 3, 32), 996)) < 0.01
    assert "input_scale" not in again.state_dict()


def quark_group(inputs):
    return {"weight": {"dtype": "int8", "qscheme": "per_channel", "ch_axis": 0}, "input_tensors": inputs}


MIXED = compressed(group("Linear", DYNAMIC), group("re:a|c", DYNAMIC), group("a"))
W8A16 = {"quant_algo": "W8A16"}


@pytest.mark.parametrize(
    ("file", "config"),
    [
        ("config.json", {"quantization_config": MIXED}),
        ("config.json", {"text_config": {"quantization_config": MIXED}}),
        ("config.json", {"compression_config": MIXED}),
        ("config.json", {"compression_config": {"quantization_config": MIXED}}),
        ("config.json", {}),
        (
            "config.json",
            {
                "quantization_config": {
                    "quant_method": "quark",
                    "global_quant_config": quark_group({"dtype": "int8", "is_dynamic": True}),
                    "layer_quant_config": {"*a": quark_group(None)},
                }
            },
        ),
        ("hf_quant_config.json", {"quantization": W8A16}),
        ("hf_quant_config.json", {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": W8A16}}),
    ],
)
def test_inputs_are_rounded_only_where_the_configuration_says_so(file, config, tmp_path):
    """The weight ignores one large input, and rounding would lose the small ones beside it."""
    codes, x = torch.ones(8, 128, dtype=torch.int8), torch.ones(1, 128)
    codes[:, 0], x[0, 0] = 0, 1000
    tensors = {f"{name}.weight": codes.clone() for name in "ab"}
    tensors |= {f"{name}.weight_scale": torch.ones(8, 1) for name in "ab"}
    if file != "config.json":  # without its configuration, this would be taken for a static scale
        tensors["a.input_scale"] = torch.ones(1) * 8
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / file).write_text(json.dumps(config))
    nb.load(model := nn.ModuleDict({name: nn.Linear(128, 8, bias=False) for name in "ab"}), tmp_path)
    assert model.a(x).unique().tolist() == [127]
    assert (model.b.settings.input_format is not None) == (file == "config.json" and bool(config))


def test_a_static_scale_is_for_the_type_that_the_configuration_names(tmp_path):
    inputs = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    tensors = {"weight": torch.ones(8, 128, dtype=torch.int8), "weight_scale": torch.ones(8, 1)}
    tensors["input_scale"] = torch.tensor([1 / 448])
    layer = load_layer(tmp_path, tensors, (8, 128), compressed(group("Linear", inputs)))
    assert error(layer(torch.ones(1, 128)), torch.full((1, 8), 128)) < 1e-5


def test_markers_and_tokenizers_among_the_weights_are_passed_over(tmp_path):
    extras = {"__index_timestep_zero__": torch.empty(0), "spiece_model": note(any="bytes")}
    assert load_layer(tmp_path, ONES | extras, (6, 4))(torch.ones(1, 4)).tolist() == [[4] * 6]


def test_a_kv_cache_scale_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="0.k_scale"):
        layer = load_layer(tmp_path, {**ONES, "k_scale": torch.ones(())}, (6, 4))
    assert layer(torch.ones(1, 4)).tolist() == [[4] * 6]


ROUNDED_AGAIN = ("nf4", "fp4")


def load_kept(tool):
    expected = safetensors.torch.load_file(KEPT / tool / "expected.safetensors")
    columns = {"mxfp8": 160, "convrot": 256}
    model = nn.ModuleDict(
        {name: nn.Linear(columns.get(name, 64), len(each), False) for name, each in expected.items()}
    )
    nb.load(model, KEPT / tool)
    return model


@pytest.mark.parametrize("tool", sorted(path.name for path in KEPT.iterdir() if path.is_dir()))
def test_kept_files_give_their_tools_own_weights(tool):
    expected = safetensors.torch.load_file(KEPT / tool / "expected.safetensors")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = load_kept(tool)
    warned = {str(each.message).split()[0] for each in caught if "rounded again" in str(each.message)}
    reported = {each.name for each in model.narrowbit_report.converted if "rounded again" in each.detail}
    assert warned == reported == expected.keys() & ROUNDED_AGAIN
    for name, layer in model.items():
        found = layer.weight.double() @ torch.linspace(-1, 2, layer.in_features).double()
        assert error(found, expected[name]) < (1e-2 if name in reported else 5e-3), name


@pytest.mark.filterwarnings("ignore:.*which narrowbit lacks")
@pytest.mark.parametrize(("tool", "name"), [("gptq", "reordered"), ("comfyui-wider", "convrot")])
def test_a_layer_that_maps_its_input_behaves_as_its_weight_says(tool, name, native, tmp_path):
    layer = load_kept(tool)[name].to(native.device)
    weight, x = layer.weight.clone(), native.normal(5, layer.in_features)
    layer.to(native.dtype)
    assert error(layer(x), x.float() @ weight.T) < 0.02

    change = torch.randn_like(weight[:, :1]) @ torch.randn_like(weight[:1]) * weight.std()
    layer.weight.data += change.to(native.dtype)
    assert layer.correction_up is not None and error(layer(x), x.float() @ (weight + change).T) < 0.02
    nb.save(layer, tmp_path)
    nb.load(again := nn.Linear(*weight.T.shape, False, native.device, native.dtype), tmp_path)
    assert torch.equal(again(x), layer(x))

    again.load_state_dict({"weight": weight})
    assert error(again.weight, weight) < 0.15
    with pytest.warns(UserWarning, match="back into floats"), mock.patch.object(weights, "_RANK_LIMIT", 0):
        layer.weight.data -= change.to(native.dtype) / 2
    assert type(layer) is nn.Linear and error(layer.weight, weight + change / 2) < 0.02


@pytest.mark.filterwarnings("ignore:.*which narrowbit lacks")
@pytest.mark.parametrize(("tool", "name"), [("gptq", "reordered"), ("comfyui-wider", "convrot")])
def test_the_graph_passes_keep_a_map_of_the_input(tool, name):
    from lowering import lowered_and_equal

    layer = load_kept(tool)[name]
    size = layer.in_features
    for before in (nn.RMSNorm(size, elementwise_affine=False), nn.LayerNorm(size), nn.GELU()):
        lowered_and_equal("dynamo", nn.Sequential(before, layer), torch.randn(40, size))


def test_a_file_that_is_only_cast_to_fp8(tmp_path):
    def build():
        return nn.Sequential(nn.Embedding(8, 64), nn.LayerNorm(64), nn.Linear(64, 16), nn.Linear(16, 16))

    state = {name: each.to(E4M3) for name, each in build().state_dict().items()}
    state["3.weight"] = state["3.weight"].float().to(torch.float8_e5m2)
    safetensors.torch.save_file(state, tmp_path / "cast.safetensors")
    (expected := build()).load_state_dict(state)
    nb.load(model := build(), tmp_path)
    assert [model[2].format, model[3].format] == ["fp8_tensor", "fp8_row"]
    assert error(model(torch.arange(8)), expected(torch.arange(8))) < 1e-5


def test_a_mutated_configuration_loads_or_is_refused(tmp_path):
    shutil.copy(KEPT / "quark-mxfp4" / "model.safetensors", tmp_path)
    nb.load(clean := nn.ModuleDict({"proj": nn.Linear(64, 32, False)}), KEPT / "quark-mxfp4")
    refused = 0
    for mutant in mutants(json.loads((KEPT / "quark-mxfp4" / "config.json").read_text())):
        (tmp_path / "config.json").write_text(mutant)
        try:
            nb.load(model := nn.ModuleDict({"proj": nn.Linear(64, 32, False)}), tmp_path)
        except ValueError:
            refused += 1
        else:
            assert torch.equal(model.proj.codes, clean.proj.codes), mutant
    assert refused > 30


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_block_fp8_as_transformers_quantizes_it(scale_fmt, tmp_path):
    import transformers
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    model, _ = tiny.qwen3()
    model.config.quantization_config = transformers.FineGrainedFP8Config(scale_fmt=scale_fmt)
    tool, state = SimpleNamespace(quantization_config=model.config.quantization_config), model.state_dict()
    state |= Fp8Quantize(tool).convert({name: each for name, each in state.items() if "_proj" in name})
    model.save_pretrained(tmp_path, state_dict=dict(state))

    name = "model.layers.1.mlp.down_proj"
    loaded = nb.from_pretrained(tmp_path).get_submodule(name)
    parts = state[f"{name}.weight"], state[f"{name}.weight_scale_inv"]
    assert loaded.format == "fp8_block"
    assert torch.equal(
        loaded.quantized.dequantize(), Fp8Dequantize(tool)._dequantize_one(*parts, torch.float32)
    )


def test_fbgemm_as_transformers_stores_it(tmp_path):
    import transformers
    from transformers.integrations.fbgemm_fp8 import FbgemmFp8Linear

    model, _ = tiny.place(tiny.llama(mlp_bias=True), "cpu", torch.bfloat16)
    model.config.quantization_config = transformers.FbgemmFp8Config()
    stored = nb.quantize(torch.randn(256, 128), "fp8_row")
    layer = model.model.layers[0].mlp.up_proj = FbgemmFp8Linear(128, 256, bias=True)
    layer.load_state_dict({"weight": stored.data, "weight_scale": stored.scales, "bias": torch.ones(256)})
    model.save_pretrained(tmp_path)

    loaded, x = (
        nb.from_pretrained(tmp_path).model.layers[0].mlp.up_proj,
        torch.randn(3, 128).bfloat16() * 2000,
    )
    expected = nb.quantize(x, "fp8_row", amax_limit=1200).dequantize() @ stored.dequantize().T + 1
    assert error(loaded(x), expected) < 5e-3


def original_sd3():
    """A one-block SD3 under the names of its own code, which has Q, K and V in one matrix."""
    block, shapes = "joint_blocks.0", {"context_embedder": (128, 32), "x_embedder.proj": (128, 4, 2, 2)}
    shapes |= {"t_embedder.mlp.0": (128, 256), "y_embedder.mlp.0": (128, 32), "final_layer.linear": (16, 128)}
    for name, rows in {
        "t_embedder.mlp.2": 128, "y_embedder.mlp.2": 128, "final_layer.adaLN_modulation.1": 256,
        f"{block}.x_block.attn.qkv": 384, f"{block}.x_block.attn.proj": 128, f"{block}.x_block.mlp.fc1": 512,
        f"{block}.x_block.adaLN_modulation.1": 768, f"{block}.context_block.attn.qkv": 384,
        f"{block}.context_block.adaLN_modulation.1": 256,
    }.items():  # fmt: skip
        shapes[name] = rows, 128
    shapes[f"{block}.x_block.mlp.fc2"] = 128, 512
    state = {"pos_embed": torch.randn(1, 64, 128)}
    for name, shape in shapes.items():
        state |= {f"{name}.weight": torch.randn(shape) / 16, f"{name}.bias": torch.randn(shape[0]) / 16}
    return state


def test_a_comfyui_file_becomes_a_diffusers_model(tmp_path):
    from diffusers.loaders.single_file_utils import convert_sd3_transformer_checkpoint_to_diffusers

    model, inputs = tiny.sd3()
    model = type(model).from_config(model.config, num_layers=1, qk_norm=None).eval()
    floats = original_sd3()
    stored = {**floats, "scaled_fp8": torch.zeros(2).to(E4M3)}  # two elements mean weight-only
    for name, weight in floats.items():
        if weight.ndim == 2:
            codes, layer = nb.quantize(weight, "fp8_tensor"), name.removesuffix(".weight")
            stored |= {name: codes.data, f"{layer}.scale_weight": codes.scales.reshape(())}
            stored[f"{layer}.scale_input"] = torch.ones(())
            floats[name] = codes.dequantize()
    model.load_state_dict(convert_sd3_transformer_checkpoint_to_diffusers(floats))
    stored = {f"model.diffusion_model.{name}": each for name, each in stored.items()}
    safetensors.torch.save_file({**stored, "vae.weight": torch.ones(1)}, tmp_path / "scaled.safetensors")
    model.save_config(tmp_path)

    built = nb.from_pretrained(tmp_path / "scaled.safetensors")
    assert built.transformer_blocks[0].attn.to_k.format == "fp8_tensor"
    assert error(tiny.run(built, inputs), tiny.run(model, inputs)) < 1e-5


@pytest.mark.parametrize("scale", ["scale", "weight.scale"])
def test_a_scale_under_an_unknown_name_is_not_lost_in_converting_names(scale, tmp_path):
    model, state, layer = tiny.sd3()[0], original_sd3(), "joint_blocks.0.x_block.mlp.fc1"
    state |= {f"{layer}.weight": state[f"{layer}.weight"].to(E4M3), f"{layer}.{scale}": torch.tensor(0.01)}
    safetensors.torch.save_file(state, tmp_path / "a.safetensors")
    with pytest.raises(ValueError, match=f"{layer}.{scale} belongs to a quantized weight"):
        nb.load(type(model).from_config(model.config, num_layers=1, qk_norm=None), tmp_path)


def test_a_folder_as_users_keep_it(tmp_path):
    """Beside the weights: a variant, an adapter and macOS's notes. Within them: a retired buffer."""
    model, inputs = tiny.llama()
    retired = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(32)}
    model.save_pretrained(tmp_path, state_dict=model.state_dict() | retired)
    for name in ("consolidated", "adapter_model", "._model", "model.fp16"):
        (tmp_path / f"{name}.safetensors").write_bytes(b"other")
    assert torch.equal(tiny.run(nb.from_pretrained(tmp_path), inputs), tiny.run(model, inputs))


def test_names_that_transformers_converts_are_found_across_shards(tmp_path):
    import transformers

    config = transformers.ViTConfig(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32, image_size=32
    )
    original, inputs = transformers.ViTModel(config).eval(), {"pixel_values": torch.randn(1, 3, 32, 32)}
    original.save_pretrained(tmp_path, max_shard_size="100KB")
    assert torch.equal(tiny.run(nb.from_pretrained(tmp_path), inputs), tiny.run(original, inputs))
    max(tmp_path.glob("*.safetensors")).unlink()
    with pytest.raises(FileNotFoundError, match="says that it holds"):
        nb.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("scheme", "format"),
    [
        ("FP8", "fp8_tensor"),
        ("FP8_DYNAMIC", "fp8_row"),
        ("FP8_BLOCK", "fp8_block"),
        ("W8A16", "int8_"),
        ("W4A16", "int4_group"),
        ("W8A8", "int8_row"),
        ("MXFP4A16", "mxfp4"),
        ("MXFP8", "mxfp8"),
        ("W4A16_ASYM", "uint4_group"),
        ("W3A16", "int4_group"),
        ("W6A8", "int8_group"),
        ("W4AFP8", "int4_group"),
        ("NVFP4", "nvfp4"),
    ],
)
def test_files_that_compressed_tensors_writes(scheme, format, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization

    model, _ = tiny.place(tiny.llama(), "cpu", torch.bfloat16)
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, scales in model.named_parameters():
        if name.endswith("scale"):
            scales.data = (2.0 ** torch.randint(-8, -5, scales.shape)).to(scales.dtype)
        if name.endswith("global_scale"):
            scales.data.fill_(0.5)
        if name.endswith("zero_point") and "ASYM" in scheme:
            scales.data.random_(-8, 8)
    layer = copy.copy(model.model.layers[1].mlp.down_proj)
    expected = quantization.fake_quantize(
        layer.weight,
        layer.weight_scale,
        layer.weight_zero_point if "ASYM" in scheme else None,
        layer.quantization_scheme.weights,
        global_scale=getattr(layer, "weight_global_scale", None),
    )
    input_scale = getattr(layer, "input_scale", None)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    built = nb.from_pretrained(tmp_path)
    loaded = built.model.layers[1].mlp.down_proj
    assert loaded.format.startswith(format)
    assert torch.equal(loaded.quantized.dequantize(), expected.float())
    assert (loaded.settings.input_format is None) or not scheme.endswith("A16")
    if scheme == "FP8":
        x = torch.randn(3, 256).bfloat16()
        rounded = quantization.fake_quantize(
            x.float(), input_scale, None, layer.quantization_scheme.input_activations
        )
        assert error(loaded(x), rounded.float() @ expected.float().T) < 5e-3
    assert built.generate(torch.tensor([[5, 6]]), min_new_tokens=2, max_new_tokens=2).shape == (1, 4)
