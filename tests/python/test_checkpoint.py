"""save, load and from_pretrained, in our own layout."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import tiny
import torch
from measures import FORMATS, error, mutants
from torch import nn

import narrowbit as nb

FILE = "narrowbit.safetensors"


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


def test_a_meta_buffer_that_no_checkpoint_holds_is_named(tmp_path):
    nb.save(tiny.llama()[0], tmp_path)
    with torch.device("meta"):
        empty, _ = tiny.llama()
    with pytest.raises(ValueError, match=r"rotary_emb\.inv_freq is on the meta device"):
        nb.load(empty, tmp_path)


def test_buffers_that_are_made_like_parameters_are_filled(tmp_path):
    import transformers

    config = transformers.IBertConfig(vocab_size=8, hidden_size=24, num_hidden_layers=1, intermediate_size=8)
    original, inputs = transformers.IBertModel(config).eval(), {"input_ids": torch.tensor([[3, 4, 5]])}
    nb.save(original, tmp_path)
    assert torch.equal(tiny.run(nb.from_pretrained(tmp_path), inputs), tiny.run(original, inputs))


def test_computed_buffers_are_as_precise_as_transformers_makes_them(tmp_path):
    import transformers

    config = transformers.CodeGenConfig(vocab_size=8, n_embd=64, n_layer=1, n_head=4, rotary_dim=16)
    transformers.CodeGenModel(config).bfloat16().save_pretrained(tmp_path)
    built, expected = nb.from_pretrained(tmp_path), transformers.CodeGenModel.from_pretrained(tmp_path)
    torch.testing.assert_close(dict(built.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)


def test_a_pipeline_saves_its_denoiser(tmp_path):
    (original, inputs), (loaded, _) = tiny.flux_pipeline(), tiny.flux_pipeline()
    nb.optimize(original)
    nb.save(original, tmp_path)
    nb.load(loaded, tmp_path)
    assert torch.equal(loaded(**inputs)[0], original(**inputs)[0])


def test_a_checkpoint_moves_between_back_ends_with_its_fused_lora(target, tmp_path):
    original, x = two_layers().to(target.dtype), torch.randn(3, 64, dtype=target.dtype)
    nb.optimize(original, weight_format="int4_group", group_size=32, input_format=None)
    original[0].weight.data += (torch.randn(48, 2) @ torch.randn(2, 64)).to(target.dtype)
    nb.save(original, tmp_path)
    with torch.device("meta"):
        loaded = two_layers()
    nb.load(loaded, tmp_path, device=target.device, backend=target.backend)
    assert error(loaded(target.put(x)), original(x)) < 4 * target.tolerance


def test_version_1_still_loads():
    """The file holds one 3 x 40 layer per format, of these values, and a tied embedding."""
    values = (torch.arange(120.0).reshape(3, 40) - 50) / 8
    model = nn.ModuleDict({format: nn.Linear(40, 3) for format in FORMATS})
    model.update({"first": nn.Embedding(3, 40), "second": nn.Embedding(3, 40)})
    nb.load(model, Path(__file__).with_name("checkpoints") / "narrowbit-v1.safetensors")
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
    "ends within its header": lambda path: path.write_bytes(path.read_bytes()[:40]),
    "Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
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


def test_what_save_pretrained_writes_is_named(tmp_path):
    model, _ = tiny.llama()
    nb.optimize(model)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"Use narrowbit\.save"):
        nb.from_pretrained(tmp_path)


def test_a_mutated_description_loads_or_is_refused(tmp_path):
    nb.optimize(original := two_layers())
    nb.save(original, tmp_path)
    with safetensors.safe_open(tmp_path / FILE, "pt") as file:
        manifest = json.loads(file.metadata()["narrowbit"])
    refused = 0
    for mutant in mutants(manifest):
        rewrite(tmp_path / FILE, lambda _, metadata, text=mutant: metadata.update(narrowbit=text))
        before = (model := two_layers())(x := torch.randn(3, 64))
        try:
            nb.load(model, tmp_path)
        except (ValueError, nb.UnsupportedError):
            refused += 1
            assert torch.equal(model(x), before), mutant
        else:
            assert error(model(x), original(x)) < 0.05, mutant
    assert refused > 100
