"""narrowbit as a quantization method of transformers and diffusers."""

import copy
import functools
import json
import os
import pickle
import subprocess
import sys
from dataclasses import replace

import pytest
import safetensors.torch
import tiny
import torch
from test_foreign_checkpoint import original_sd3
from torch import nn

import narrowbit as nb

MODELS = [tiny.llama, tiny.gpt2, tiny.t5, tiny.gpt_oss, tiny.flux, tiny.wan]


def quantized(model):
    return {name for name, each in model.named_modules() if isinstance(each, nb.QuantizedLinear)}


def same(first, second, inputs):
    return quantized(first) == quantized(second) and torch.equal(
        tiny.run(first, inputs), tiny.run(second, inputs)
    )


def attention_calls(model, inputs):
    with nb.trace() as calls:
        tiny.run(model, inputs)
    return sum(call.op == "attention" for call in calls)


@pytest.mark.parametrize("make", MODELS)
def test_loading_with_the_config_is_optimizing(make, native, tmp_path):
    original, inputs = tiny.place(make(), native.device, native.dtype)
    original.save_pretrained(tmp_path, max_shard_size="300KB")
    where = {"dtype": native.dtype, "device_map": native.device}
    options = {"weight_format": "int4_group", "attention": "exact"}
    expected = type(original).from_pretrained(tmp_path, **where)
    report = nb.optimize(expected, **options)
    model = type(original).from_pretrained(
        tmp_path, quantization_config=nb.NarrowbitConfig(**options), **where
    )
    assert quantized(model) and same(model, expected, inputs)
    assert attention_calls(model, inputs) == attention_calls(expected, inputs)
    assert model.narrowbit_report.converted == report.converted
    assert model.narrowbit_report.bytes_after == report.bytes_after


@pytest.mark.parametrize("make", [tiny.llama, tiny.gpt2, tiny.flux])
def test_one_float_layer_exists_at_a_time(make, tmp_path):
    original, _ = make()
    original.save_pretrained(tmp_path)
    floats, history = [], []

    def record(module, name, parameter):
        if name == "weight" and not parameter.is_meta:
            floats.append(module)
            held = [(each, each._parameters.get("weight")) for each in floats]
            history.append({each for each, weight in held if weight is not None and not weight.is_meta})

    with nn.modules.module.register_module_parameter_registration_hook(record):
        model = type(original).from_pretrained(tmp_path, quantization_config=nb.NarrowbitConfig())
    layers = {model.get_submodule(name) for name in quantized(model)}
    assert layers <= set(floats)
    assert max(len(layers & each) for each in history) == 0  # the hook runs before the new one is set


@pytest.mark.parametrize("make", MODELS)
def test_save_pretrained_round_trips_in_its_own_folder(make, native, tmp_path):
    original, inputs = tiny.place(make(), native.device, torch.bfloat16)
    original.save_pretrained(tmp_path)
    report = nb.optimize(original, attention="fp8")
    original.save_pretrained(tmp_path, max_shard_size="200KB")
    assert (
        json.loads((tmp_path / "config.json").read_text())["quantization_config"]["quant_method"]
        == "narrowbit"
    )
    loaded, information = type(original).from_pretrained(
        tmp_path, device_map=native.device, output_loading_info=True
    )
    assert same(loaded, original, inputs)
    assert not any(information.values())
    built = nb.from_pretrained(tmp_path, native.device)
    assert same(built, original, inputs)
    for each in (loaded.narrowbit_report, built.narrowbit_report):
        assert [(entry.name, entry.weights) for entry in each.converted] == [
            (entry.name, entry.weights) for entry in report.converted
        ]
        assert replace(each, entries=()) == replace(report, entries=())
    nb.save(loaded, tmp_path)
    assert same(type(original).from_pretrained(tmp_path, device_map=native.device), original, inputs)


def test_transformers_reads_no_weight_ahead(tmp_path, monkeypatch):
    from transformers import core_model_loading

    original, _ = tiny.llama()
    original.save_pretrained(tmp_path)
    monkeypatch.setattr(core_model_loading, "ThreadPoolExecutor", None)
    assert quantized(type(original).from_pretrained(tmp_path, quantization_config=nb.NarrowbitConfig()))
    assert "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ


def test_arguments_about_the_whole_model_reach_it(tmp_path):
    (original, _), options = tiny.llama(), {"kv_cache": "fp8", "skip": "*.0.mlp", "include": "lm_head"}
    original.save_pretrained(tmp_path)
    nb.optimize(original, **options)
    model = type(original).from_pretrained(tmp_path, quantization_config=nb.NarrowbitConfig(**options))
    assert quantized(model) == quantized(original)
    model.save_pretrained(tmp_path)
    problems = []
    for each in (model, original, type(model).from_pretrained(tmp_path), nb.from_pretrained(tmp_path)):
        with nb.trace() as calls:
            each.generate(torch.tensor([[5, 6]]), min_new_tokens=3, max_new_tokens=3)
        problems.append([call.problem for call in calls])
    assert problems == problems[:1] * 4 and any("e4m3" in each or "fp8" in each for each in problems[0])


def test_a_part_that_was_optimized_alone_is_saved_with_its_fused_lora(tmp_path):
    model, inputs = tiny.llama()
    nb.optimize(mlp := model.model.layers[0].mlp, weight_format="int8_row")
    mlp.up_proj.weight.data += torch.randn(256, 1) @ torch.randn(1, 128)
    copy.deepcopy(model).save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert same(loaded, model, inputs)
    assert same(pickle.loads(pickle.dumps(loaded)), model, inputs)


def test_a_folder_loads_with_another_head_type_or_attention(tmp_path):
    import transformers

    model, inputs = tiny.llama(pad_token_id=0)
    nb.optimize(model)
    model.save_pretrained(tmp_path)
    assert same(transformers.AutoModel.from_pretrained(tmp_path), model.model, inputs)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert same(classifier.model, model.model, inputs) and attention_calls(classifier, inputs) == 2
    eager = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16, attn_implementation="eager")
    assert tiny.run(eager, inputs).dtype == torch.bfloat16 and attention_calls(eager, inputs) == 0

    model.model.save_pretrained(tmp_path)
    assert same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).model, model.model, inputs)


def test_weights_that_transformers_splits_as_it_loads(tmp_path):
    """Early versions of transformers lack this model, whose file holds Q, K and V as one matrix."""
    import transformers

    sizes = {"vocab_size": 96, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 64}
    splits = "nomic_bert" in transformers.CONFIG_MAPPING
    config = transformers.AutoConfig.for_model(
        "nomic_bert" if splits else "bert", num_hidden_layers=1, **sizes
    )
    original, inputs = transformers.AutoModel.from_config(config).eval(), tiny.llama()[1]
    original.save_pretrained(tmp_path)
    assert splits == any(
        "Wqkv" in name for name in safetensors.torch.load_file(tmp_path / "model.safetensors")
    )
    assert same(nb.from_pretrained(tmp_path), original, inputs)
    model = transformers.AutoModel.from_pretrained(tmp_path, quantization_config=nb.NarrowbitConfig())
    nb.optimize(original)
    assert same(model, original, inputs)
    model.save_pretrained(tmp_path)
    assert same(transformers.AutoModel.from_pretrained(tmp_path), original, inputs)


OWN_CODE = """
import transformers
class Config(transformers.LlamaConfig):
    model_type = "own"
class Model(transformers.LlamaForCausalLM):
    config_class = Config
"""


def test_a_models_own_code_is_saved_with_it(tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM, dynamic_module_utils

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path / "cache")
    original, inputs = tiny.llama()
    original.config.auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    original.save_pretrained(tmp_path / "floats")
    (path := tmp_path / "floats/config.json").write_text(path.read_text().replace('"llama"', '"own"'))
    (tmp_path / "floats/own.py").write_text(OWN_CODE)
    load = functools.partial(AutoModelForCausalLM.from_pretrained, trust_remote_code=True)
    nb.save(model := load(tmp_path / "floats", quantization_config=nb.NarrowbitConfig()), tmp_path / "ours")
    assert same(load(tmp_path / "ours"), model, inputs)


def test_a_pipeline_takes_the_config_and_round_trips(tmp_path):
    import diffusers

    original, inputs = tiny.flux_pipeline()
    absent = {name: None for name, part in original.components.items() if part is None}
    original.save_pretrained(tmp_path)
    nb.optimize(original)
    config = nb.NarrowbitConfig()
    for given in (
        diffusers.PipelineQuantizationConfig(quant_mapping={"transformer": config}),
        diffusers.PipelineQuantizationConfig("narrowbit", {"weight_format": "auto"}, "transformer"),
        config,
    ):
        pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path, quantization_config=given, **absent)
        assert torch.equal(pipeline(**inputs)[0], original(**inputs)[0])
    pipeline.save_pretrained(tmp_path)
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path, **absent)
    nb.load(other := tiny.flux_pipeline()[0], tmp_path)
    for pipeline in (loaded, other):
        assert torch.equal(pipeline(**inputs)[0], original(**inputs)[0])


def test_a_pipelines_config_means_what_optimizes_arguments_do(tmp_path):
    original, inputs = tiny.flux_pipeline()
    absent = {name: None for name, part in original.components.items() if part is None}
    original.save_pretrained(tmp_path)
    for options in ({"skip": "transformer.single_transformer_blocks"}, {"example_inputs": inputs}):
        report = nb.optimize(expected := copy.deepcopy(original), **options)
        config = nb.NarrowbitConfig(**options)
        pipeline = type(original).from_pretrained(tmp_path, quantization_config=config, **absent)
        assert quantized(pipeline.transformer) == quantized(expected.transformer)
        assert (pipeline.transformer.narrowbit_report.output_error is None) == (report.output_error is None)
        assert type(original).from_pipe(pipeline).to(torch.bfloat16).transformer.dtype == torch.bfloat16


def test_a_pipeline_that_cannot_be_saved_writes_nothing(tmp_path):
    pipeline, _ = tiny.flux_pipeline()
    nb.optimize(pipeline)
    with pytest.raises(ValueError, match="safe_serialization"):
        pipeline.save_pretrained(tmp_path, False)
    pipeline.transformer.fuse_qkv_projections()
    with pytest.raises(ValueError, match="not what its configuration builds"):
        pipeline.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_layers_that_a_device_map_leaves_on_the_cpu_run(cuda, tmp_path):
    original, inputs = tiny.place(tiny.llama(), "cuda", torch.bfloat16)
    original.save_pretrained(tmp_path / "floats")
    expected = type(original).from_pretrained(tmp_path / "floats", device_map="cuda")
    nb.optimize(expected, capture=False)
    expected.save_pretrained(tmp_path / "ours")
    parts = ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head")
    where = dict.fromkeys(parts, 0) | {"model.layers.1": "cpu"}
    for name, config in (("floats", nb.NarrowbitConfig(capture=False)), ("ours", None)):
        model = type(original).from_pretrained(tmp_path / name, device_map=where, quantization_config=config)
        assert same(model, expected, inputs)


def test_what_cannot_be_honoured_is_refused(tmp_path):
    with pytest.raises(TypeError, match="no argument 'bits'"):
        nb.NarrowbitConfig(bits=4)
    with pytest.raises(ValueError, match="weight_format"):
        nb.NarrowbitConfig(weight_format="int3")
    (model, _), (denoiser, _), config = tiny.llama(), tiny.flux(), nb.NarrowbitConfig()
    model.save_pretrained(tmp_path)
    with pytest.raises((ValueError, RuntimeError), match=r"has shape \[96, 128\]|mismatch"):
        type(model).from_pretrained(tmp_path, quantization_config=config, vocab_size=64)
    with pytest.raises(ValueError, match="disk"):
        type(model).from_pretrained(tmp_path, quantization_config=config, device_map={"": "disk"})
    nb.optimize(model), nb.optimize(denoiser)
    with pytest.raises(ValueError, match="state_dict is not the model's own"):
        model.save_pretrained(tmp_path, state_dict=tiny.llama()[0].state_dict())
    with pytest.raises(ValueError, match="safe_serialization"):
        denoiser.save_pretrained(tmp_path, safe_serialization=False)


@pytest.mark.parametrize("make", [tiny.llama, tiny.flux])
@pytest.mark.parametrize("lost", ["scales", "weight", "metadata"])
def test_a_damaged_folder_is_refused(make, lost, tmp_path):
    model, _ = make()
    nb.optimize(model)
    model.save_pretrained(tmp_path)
    with safetensors.safe_open(path := next(tmp_path.glob("*.safetensors")), "pt") as file:
        metadata, tensors = (
            file.metadata(),
            {name: file.get_tensor(name).clone() for name in file.offset_keys()},
        )
    if lost != "metadata":
        del tensors[name := next(name for name in tensors if name.endswith(lost))]
    safetensors.torch.save_file(tensors, path, None if lost == "metadata" else metadata)
    with pytest.raises(ValueError, match="lost narrowbit's metadata" if lost == "metadata" else name):
        type(model).from_pretrained(tmp_path)


def test_a_state_dict_beside_the_configuration_is_refused(tmp_path):
    tiny.flux()[0].save_pretrained(tmp_path)
    model = type(tiny.flux()[0]).from_pretrained(tmp_path, quantization_config=nb.NarrowbitConfig())
    model.save_config(tmp_path)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "diffusion_pytorch_model.safetensors")
    with pytest.raises(ValueError, match="an optimized model's state dict"):
        type(model).from_pretrained(tmp_path)


def test_another_tools_codes_are_not_taken_for_floats(tmp_path):
    """transformers passes over a method that it does not know."""
    model, _ = tiny.llama()
    model.config.quantization_config = {"quant_method": "other"}
    model.save_pretrained(tmp_path, state_dict=model.state_dict() | {"lm_head.weight_scale": torch.ones(1)})
    with pytest.raises(ValueError, match=r"lm_head\.weight_scale, so it is quantized already"):
        type(model).from_pretrained(tmp_path, quantization_config=nb.NarrowbitConfig())


def test_a_single_file_takes_the_config_unless_it_is_quantized(tmp_path):
    model, inputs = tiny.sd3()
    type(model).from_config(model.config, num_layers=1, qk_norm=None).save_config(tmp_path)
    load = functools.partial(
        type(model).from_single_file, str(tmp_path / "a.safetensors"), config=str(tmp_path)
    )
    safetensors.torch.save_file(state := original_sd3(), tmp_path / "a.safetensors")
    nb.optimize(expected := copy.deepcopy(load()))
    assert same(copy.deepcopy(load(quantization_config=nb.NarrowbitConfig())), expected, inputs)
    safetensors.torch.save_file(
        state | {"final_layer.linear.scale_weight": torch.ones(1)}, tmp_path / "a.safetensors"
    )
    with pytest.raises(ValueError, match="quantized already"):
        load(quantization_config=nb.NarrowbitConfig())


NEW_PROCESS = """
import sys, pytest, torch
if sys.argv[2] == "first":
    import narrowbit
    assert not {"transformers", "diffusers"} & sys.modules.keys()
import transformers
if sys.argv[2] == "last":
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.LlamaForCausalLM.from_pretrained(sys.argv[1])
    import narrowbit
model = transformers.LlamaForCausalLM.from_pretrained(sys.argv[1], attn_implementation="narrowbit")
torch.save(model(torch.arange(8)[None]).logits, sys.argv[1] + "/logits.pt")
"""


@pytest.mark.parametrize("order", ["first", "last"])
def test_a_new_process_needs_only_the_import(order, tmp_path):
    model, _ = tiny.llama()
    nb.optimize(model)
    model.save_pretrained(tmp_path)
    subprocess.run([sys.executable, "-c", NEW_PROCESS, tmp_path, order], check=True, timeout=300)
    assert torch.equal(torch.load(tmp_path / "logits.pt"), model(torch.arange(8)[None]).logits)
