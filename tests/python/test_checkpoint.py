"""save, load and from_pretrained, in our layout and in other tools'."""

import copy
import json
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import tiny
import torch
from measures import FORMATS, bits, error
from torch import nn

import narrowbit as nb

FILE = "narrowbit.safetensors"
E4M3 = torch.float8_e4m3fn


def two_layers(columns=64):
    return nn.Sequential(nn.Linear(columns, 48), nn.LayerNorm(48), nn.Linear(48, 32))


@pytest.mark.parametrize("make", [tiny.llama, tiny.gpt2, tiny.flux, tiny.wan])
def test_a_saved_model_comes_back_with_identical_output(make, native, tmp_path):
    original, inputs = tiny.place(make(), native.device, torch.bfloat16)
    nb.optimize(original, attention="fp8")
    nb.save(original, tmp_path)
    loaded, _ = tiny.place(make(), native.device, torch.bfloat16)
    nb.load(loaded, tmp_path)
    built = nb.from_pretrained(tmp_path, native.device)
    assert type(built) is type(original)
    assert torch.equal(tiny.run(loaded, inputs), tiny.run(original, inputs))
    assert torch.equal(tiny.run(built, inputs), tiny.run(original, inputs))
    if make is tiny.gpt2:
        assert built.lm_head.weight is built.transformer.wte.weight


def test_a_pipeline_saves_its_denoiser(tmp_path):
    (original, inputs), (loaded, _) = tiny.flux_pipeline(), tiny.flux_pipeline()
    nb.optimize(original)
    nb.save(original, tmp_path)
    nb.load(loaded, tmp_path)
    assert torch.equal(loaded(**inputs)[0], original(**inputs)[0])


def test_a_checkpoint_moves_between_back_ends_with_its_fused_lora(target, tmp_path):
    original, x = two_layers(), torch.randn(3, 64)
    nb.optimize(original, weight_format="int4_group", group_size=32, input_format=None)
    original[0].weight.data += torch.randn(48, 2) @ torch.randn(2, 64)
    nb.save(original, tmp_path)
    with torch.device("meta"):
        loaded = two_layers()
    nb.load(loaded, tmp_path, device=target.device, backend=target.backend)
    assert error(loaded.to(target.dtype)(target.put(x)), original(x)) < 4 * target.tolerance


def test_version_1_still_loads():
    """The file holds one 3 x 40 layer per format, of these values, and a tied embedding."""
    values = (torch.arange(120.0).reshape(3, 40) - 50) / 8
    model = nn.ModuleDict({format: nn.Linear(40, 3) for format in FORMATS})
    model.update({"first": nn.Embedding(3, 40), "second": nn.Embedding(3, 40)})
    nb.load(model, Path(__file__).with_name("checkpoint-v1.safetensors"))
    assert torch.equal(model["second"].weight, values)
    for format in FORMATS:
        assert model[format].format == format
        assert torch.equal(model[format].quantized.dequantize(), nb.quantize(values, format).dequantize())
        assert model[format].bias.tolist() == [1, 2, 3]


def rewrite(path, change):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: each.clone() for name, each in safetensors.torch.load_file(path).items()}
    change(tensors, metadata)
    safetensors.torch.save_file(tensors, path, metadata)


DAMAGE = {
    r"truncated: it ends before \d\.\w+": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "not a safetensors file": lambda path: path.write_bytes(b"text"),
    "lacks 1.bias": lambda path: rewrite(path, lambda tensors, _: tensors.pop("1.bias")),
    "lacks 2.scales": lambda path: rewrite(path, lambda tensors, _: tensors.pop("2.scales")),
    "holds extra": lambda path: rewrite(path, lambda tensors, _: tensors.update(extra=torch.ones(1))),
    "2.bias is": lambda path: rewrite(path, lambda tensors, _: tensors.update({"2.bias": torch.ones(3)})),
    "2.codes and 2.scales": lambda path: rewrite(
        path, lambda tensors, _: tensors.update({"2.scales": torch.ones(3, 1)})
    ),
    "version 2": lambda path: rewrite(path, lambda _, metadata: metadata.update(narrowbit='{"version": 2}')),
    "damaged description": lambda path: rewrite(
        path, lambda _, metadata: metadata.update(narrowbit='{"version": 1}')
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_changes_nothing(message, tmp_path):
    original, model, x = two_layers(), two_layers(), torch.randn(3, 64)
    nb.optimize(original)
    nb.save(original, tmp_path)
    DAMAGE[message](tmp_path / FILE)
    before = model(x)
    with pytest.raises(ValueError, match=message):
        nb.load(model, tmp_path)
    assert torch.equal(model(x), before)


def test_another_models_checkpoint_is_named(tmp_path):
    nb.optimize(original := two_layers())
    nb.save(original, tmp_path)
    with pytest.raises(ValueError, match=r"0.weight has shape \[48, 64\]"):
        nb.load(two_layers(96), tmp_path)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(_tensors, path, _metadata):
        path.write_bytes(b"half")
        raise OSError("no space")

    nb.save(two_layers(), tmp_path)
    before = (tmp_path / FILE).read_bytes()
    monkeypatch.setattr(safetensors.torch, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        nb.save(two_layers(), tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {FILE: before}


def load_layer(folder, tensors, shape, config=None):
    safetensors.torch.save_file(
        {f"0.{name}": each for name, each in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(
        json.dumps({"quantization_config": config}, indent=1), "utf-8-sig", newline="\r\n"
    )
    nb.load(model := nn.Sequential(nn.Linear(shape[1], shape[0], bias=False)), folder)
    return model[0]


@pytest.mark.parametrize(
    ("format", "name", "shape", "config"),
    [
        ("fp8_row", "weight_scale", (-1, 1), {"quant_method": "fbgemm_fp8"}),
        ("fp8_row", "weight_scale", (-1,), {"quant_method": "quark"}),
        ("fp8_block", "weight_scale_inv", (2, 5), {"quant_method": "fp8", "weight_block_size": [128, 128]}),
        ("mxfp4", "weight_scale", (-1, 18), {"quant_method": "quark"}),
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


ONES = {"weight": torch.ones(6, 4).to(E4M3), "weight_scale": torch.ones(6, 1).bfloat16()}


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({**ONES, "weight_scale": torch.tensor([1.0, 2, 4])}, None, "0.weight_scale"),
        ({**ONES, "weight_zero_point": torch.ones(6, 1)}, None, "0.weight_zero_point"),
        ({**ONES, "weight_g_idx": torch.arange(4)}, None, "0.weight_g_idx"),
        ({**ONES, "weight_global_scale": torch.ones(1)}, None, "0.weight_global_scale"),
        ({"weight": ONES["weight"]}, None, "0.weight is .* no scale"),
        (ONES, {"quant_method": "awq"}, "quant_method"),
        (ONES, {"quant_method": "fp8", "weight_block_size": [1, 96]}, "weight_block_size"),
    ],
)
def test_what_narrowbit_lacks_is_refused_by_name(tensors, config, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_layer(tmp_path, tensors, (6, 4), config)


def test_a_static_input_scale_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="0.input_scale"):
        layer = load_layer(tmp_path, {**ONES, "input_scale": torch.ones(())}, (6, 4))
    assert layer(torch.ones(1, 4)).tolist() == [[4] * 6]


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
            scales.data = 2.0 ** torch.randint(-8, -5, scales.shape).to(scales.dtype)
    layer = copy.copy(model.model.layers[1].mlp.down_proj)
    expected = quantization.fake_quantize(
        layer.weight, layer.weight_scale, None, layer.quantization_scheme.weights
    )
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    with warnings.catch_warnings(action="ignore"):  # FP8's static input scales
        built = nb.from_pretrained(tmp_path)
    loaded = built.model.layers[1].mlp.down_proj
    assert loaded.format.startswith(format)
    assert torch.equal(loaded.quantized.dequantize(), expected.float())
    assert (loaded.settings.input_format is None) or not scheme.endswith("A16")
    assert built.generate(torch.tensor([[5, 6]]), min_new_tokens=2, max_new_tokens=2).shape == (1, 4)
