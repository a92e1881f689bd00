"""save, load and from_pretrained, in our own layout."""

import functools
import itertools
import json
import shutil
import sys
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


@pytest.mark.parametrize(
    "spelling", ["int8_row+h64", "fp8_row+h32", "int4_group:32+f16", "uint4_group:64+bf16+h64", "nvfp4"]
)
def test_a_format_comes_back_with_its_turn_and_all_its_parts(spelling, tmp_path):
    original, model, x = (
        nn.Sequential(nn.Linear(64, 48)),
        nn.Sequential(nn.Linear(64, 48)),
        torch.randn(3, 64),
    )
    nb.optimize(original, weight_format=spelling)
    nb.optimize(model, weight_format="uint4_group")
    nb.save(original, tmp_path)
    nb.load(model, tmp_path)
    assert model[0].spelling == spelling and model.state_dict().keys() == original.state_dict().keys()
    assert torch.equal(model(x), original(x))


def test_layers_that_shared_a_weight_share_it_again(tmp_path):
    original, model = (nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)) for _ in range(2))
    original[1].weight = original[0].weight
    nb.optimize(original, weight_format="uint4_group")
    nb.save(original, tmp_path)
    nb.load(model, tmp_path)
    assert model[1].codes is model[0].codes and model[1].offsets is model[0].offsets
    assert torch.equal(model(x := torch.randn(3, 64)), original(x))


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
    "version 3": lambda path: rewrite(path, lambda _, metadata: metadata.update(narrowbit='{"version": 3}')),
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
    with pytest.raises(ValueError, match=message) as caught:
        nb.load(model, tmp_path)
    assert str(tmp_path) in str(caught.value)
    assert torch.equal(model(x), before)


def test_another_models_checkpoint_is_named(tmp_path):
    nb.optimize(original := two_layers())
    nb.save(original, tmp_path)
    with pytest.raises(ValueError, match=r"0.weight has shape \[48, 64\]"):
        nb.load(two_layers(96), tmp_path)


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


def optimized(make, **options):
    model, inputs = make()
    nb.optimize(model, **options)
    return model, inputs


def test_compiled_parts_are_saved_and_loaded_under_plain_names(tmp_path):
    original, inputs = optimized(tiny.llama)
    expected = tiny.run(original, inputs)
    original.model.layers[0] = torch.compile(original.model.layers[0])
    nb.save(torch.compile(original), tmp_path)
    assert torch.equal(tiny.run(nb.from_pretrained(tmp_path), inputs), expected)
    model, _ = tiny.llama()
    nb.load(torch.compile(model), tmp_path)
    assert torch.equal(tiny.run(model, inputs), expected)


def add_adapter(model):
    from peft import LoraConfig

    model.add_adapter(LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (add_adapter, "base_layer.weight is .* in the model, and would be absent"),
        (lambda model: model.fuse_qkv_projections(), "to_qkv"),
        (lambda model: model.single_transformer_blocks.pop(0), "absent in the model"),
        (lambda model: model.enable_layerwise_casting(compute_dtype=torch.float32), "layerwise casting"),
    ],
)
def test_a_model_that_would_not_load_is_not_saved(change, message, tmp_path):
    model, _ = optimized(tiny.flux, skip=["*attn"])
    change(model)
    for save in (model.save_pretrained, functools.partial(nb.save, model)):
        with pytest.raises(ValueError, match=message):
            save(tmp_path / "new")
    assert not any(tmp_path.iterdir())


def test_a_changed_model_is_saved_within_a_plain_module(tmp_path):
    (original, inputs), (model, _) = optimized(tiny.flux), tiny.flux()
    add_adapter(original), add_adapter(model)
    nb.save(nn.Sequential(original), tmp_path)
    nb.load(nn.Sequential(model), tmp_path)
    assert torch.equal(tiny.run(model, inputs), tiny.run(original, inputs))


@pytest.mark.parametrize("make", [tiny.flux, tiny.gpt2, tiny.llama, tiny.gpt_oss])
@pytest.mark.parametrize("whole_blocks", [False, True])
def test_a_model_that_is_offloaded_to_memory_is_saved_whole(make, whole_blocks, tmp_path):
    import accelerate

    model, inputs = optimized(make)
    expected = tiny.run(model, inputs)
    model.save_pretrained(tmp_path / "before")
    blocks = list(model._no_split_modules) if whole_blocks else None
    accelerate.cpu_offload(
        model, torch.device("cpu"), offload_buffers=whole_blocks, preload_module_classes=blocks
    )
    model.save_pretrained(tmp_path / "after")
    nb.save(model, tmp_path / "ours")
    assert all(each.is_meta for each in model.parameters())
    assert torch.equal(tiny.run(model, inputs), expected)
    files = (next((tmp_path / name).glob("*.safetensors")) for name in ("before", "after"))
    torch.testing.assert_close(*map(safetensors.torch.load_file, files), rtol=0, atol=0)
    for name in ("after", "ours"):
        assert torch.equal(tiny.run(type(model).from_pretrained(tmp_path / name), inputs), expected)


def test_offloaded_weights_are_not_overwritten_nor_saved_from_disk(tmp_path):
    import accelerate

    (on_disk, _), (sequential, _), cpu = tiny.flux(), tiny.flux(), torch.device("cpu")
    nb.save(on_disk, tmp_path / "saved")
    on_disk.enable_group_offload(
        cpu, cpu, num_blocks_per_group=1, offload_to_disk_path=str(tmp_path / "disk")
    )
    accelerate.cpu_offload(sequential, cpu)
    with pytest.raises(ValueError, match="save before offloading"):
        nb.save(on_disk, tmp_path / "saved")
    for model in (on_disk, sequential):
        with pytest.raises(ValueError, match="load before offloading"):
            nb.load(model, tmp_path / "saved")


def test_a_head_that_was_untied_and_a_pooler_that_was_left_out_stay_so(tmp_path):
    import transformers

    untied, inputs = tiny.gpt2()
    untied.lm_head.weight = nn.Parameter(torch.randn_like(untied.lm_head.weight))
    config = transformers.BertConfig(vocab_size=96, hidden_size=48, num_hidden_layers=1, intermediate_size=32)
    for model in (untied, transformers.BertModel(config, add_pooling_layer=False).eval()):
        nb.optimize(model)
        nb.save(model, folder := tmp_path / type(model).__name__)
        for loaded in (nb.from_pretrained(folder), type(model).from_pretrained(folder)):
            assert torch.equal(tiny.run(loaded, inputs), tiny.run(model, inputs))
            assert getattr(loaded, "pooler", None) is None


@pytest.mark.parametrize(
    ("make", "key", "value"),
    [
        (tiny.llama, "rms_norm_eps", 0.1),
        (tiny.llama, "rope_parameters", {"rope_type": "default", "rope_theta": 5.0}),
        (tiny.gpt2, "n_head", 4),
        (tiny.flux, "axes_dims_rope", (32, 16, 16)),
    ],
)
def test_a_model_of_the_same_shapes_but_another_configuration_is_refused(make, key, value, tmp_path):
    original, _ = optimized(make)
    nb.save(original, tmp_path)
    if make is tiny.flux:
        other = type(original).from_config(original.config, **{key: value})
    else:
        other = type(original)(type(original.config).from_dict(original.config.to_dict() | {key: value}))
    with pytest.raises(ValueError, match=f"another model: {key}"):
        nb.load(other, tmp_path)
    nb.load(other, tmp_path, check_config=False)
    assert any(isinstance(each, nb.QuantizedLinear) for each in other.modules())


@pytest.mark.parametrize("built_within", [False, True])
@pytest.mark.parametrize("loaded_within", [False, True])
def test_inference_mode_makes_no_difference(built_within, loaded_within, tmp_path):
    nb.optimize(original := two_layers())
    original[1].bias.data.normal_()
    nb.save(original, tmp_path)
    with torch.inference_mode(built_within):
        model, x = two_layers(), torch.randn(3, 64)
    with torch.inference_mode(loaded_within):
        nb.load(model, tmp_path)
    with torch.no_grad():
        assert torch.equal(model(x), original(x))
    assert not model[0].codes.is_inference()


def test_ctrl_c_at_any_line_leaves_the_old_model_or_the_new(tmp_path):
    nb.optimize(original := two_layers())
    original[1].bias.data.normal_()
    nb.save(original, tmp_path)
    x, outcomes = torch.randn(3, 64), set()
    for countdown in itertools.count(0, 2):
        before = (model := two_layers())(x)
        finished = interrupted(functools.partial(nb.load, model, tmp_path), countdown, "rewire")
        assert torch.equal(model(x), before) or torch.equal(model(x), original(x))
        if finished:
            break
        outcomes.add(torch.equal(model(x), before))
    assert outcomes == {False, True}


def interrupted(run, countdown, start):
    """Raises a KeyboardInterrupt at one of our lines, counted from the call of `start`. True if none came."""
    started = False

    def trace(frame, event, _):
        nonlocal countdown, started
        started = started or frame.f_code.co_name == start
        if started and event == "line" and (countdown := countdown - 1) == -1:
            raise KeyboardInterrupt
        return trace if str(Path(nb.__file__).parent) in frame.f_code.co_filename else None

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        run()
    except KeyboardInterrupt:
        return False
    finally:
        sys.settrace(earlier)
    return True


def test_narrow_sums_that_version_1_chose_by_itself_are_dropped(tmp_path):
    path = Path(shutil.copy(Path(__file__).with_name("checkpoints") / "narrowbit-v1.safetensors", tmp_path))
    rewrite(
        path, lambda _, metadata: metadata.update(narrowbit=metadata["narrowbit"].replace("precise", "fast"))
    )
    model = nn.ModuleDict({format: nn.Linear(40, 3) for format in FORMATS})
    model.update({"first": nn.Embedding(3, 40), "second": nn.Embedding(3, 40)})
    nb.load(model, path)
    assert {model[format].settings.accumulate for format in FORMATS} == {"precise"}
