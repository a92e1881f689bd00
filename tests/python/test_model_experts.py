"""`optimize` on mixtures of experts."""

import copy
import io

import peft
import pytest
import tiny
import torch
from capturing import graphs  # noqa: F401
from measures import error

import narrowbit as nb
from narrowbit.convert.stacks import source_of

_FEW = {"num_experts_per_tok": 2, "initializer_range": 0.08}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "num_key_value_heads": 2, "head_dim": 64}
CONFIGS = {
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 64},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "swiglu_limit": 7.0},
    "deepseek_v3": {
        "n_routed_experts": 8, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 64,
        "first_k_dense_replace": 0, **_LATENT,
    },
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 128, "num_experts_per_tok": 1},
}  # fmt: skip


def make(architecture, **changes):
    model, inputs = tiny._language(
        architecture, **tiny._DECODER | _FEW | CONFIGS.get(architecture, {}) | changes
    )
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_(std=0.3)
    return model, inputs


def layers_of(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, nb.QuantizedExperts)}


def dequantize_into(twin, model):
    for name, module in model.named_modules():
        own = twin.get_submodule(name)
        if isinstance(module, nb.QuantizedLinear):
            own.weight.data = module.dense_weight()
        if isinstance(module, nb.QuantizedExperts):
            gate_up, down = (stack.dequantize(own.down_proj.dtype) for stack in module.quantized().values())
            if source_of(own).is_interleaved:
                gate_up = torch.stack(gate_up.chunk(2, 1), 2).flatten(1, 2)
            if getattr(own, "is_transposed", True):
                gate_up, down = gate_up.mT, down.mT
            own.gate_up_proj.data, own.down_proj.data = gate_up.contiguous(), down.contiguous()


def token_errors(actual, expected):
    """Rounding may send a token to another expert, so tests judge most tokens and not all."""
    actual, expected = actual.float().flatten(0, -2), expected.float().flatten(0, -2)
    return (actual - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize("architecture", CONFIGS)
def test_models_match_their_dequantized_twins(native, architecture, graphs):  # noqa: F811
    model, inputs = tiny.place(make(architecture, num_hidden_layers=1), native.device, native.dtype)
    twin, options = copy.deepcopy(model), {"input_format": None, "attention": None}
    report = nb.optimize(model, capture=False, strict=True, **options)
    assert [entry.kind for entry in report.converted].count("experts") == 1
    assert not any("router" in entry.name or entry.name.endswith(".gate") for entry in report.converted)
    assert not any("expert" in entry.name for entry in report.left)
    assert report.converted_share > 0.8
    assert report.bytes_after == sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    dequantize_into(twin, model)
    expected, limit = tiny.run(twin, inputs), 1e-4 if native.dtype == torch.float32 else 0.04
    assert token_errors(tiny.run(model, inputs), expected).quantile(0.8) < limit

    report = nb.optimize(model, capture=True, **options)
    with nb.trace() as calls:
        assert token_errors(tiny.run(model, inputs), expected).quantile(0.8) < limit
    assert not report.uncaptured
    assert any("narrowbit.experts" in graph.code for graph in graphs)
    assert any(call.problem.startswith("experts") for call in calls)


@pytest.mark.parametrize(("weight_format", "limit"), [("auto", 0.06), ("4bit", 0.35), ("mxfp4", 0.45)])
def test_defaults_stay_close_to_floats(target, weight_format, limit):
    model, inputs = tiny.place(make("qwen3_moe", num_hidden_layers=1), target.device, target.dtype)
    expected = tiny.run(model, inputs)
    nb.optimize(model, weight_format=weight_format, backend=target.backend, capture=False, strict=True)
    assert token_errors(tiny.run(model, inputs), expected).median() < limit


def test_skip_dry_run_and_a_second_call():
    model, _ = make("mixtral")
    assert len([each for each in nb.optimize(model, dry_run=True).converted if each.kind == "experts"]) == 2
    assert not layers_of(model)
    report = nb.optimize(model, skip=["*.0.mlp.experts"])
    assert list(layers_of(model)) == ["model.layers.1.mlp.experts"]
    assert [each.detail for each in report.left if each.kind == "experts"] == ["named in skip"]
    assert "already int8_row" in str(nb.optimize(model))
    assert len(layers_of(model)) == 2


def test_a_router_that_is_a_linear_layer_keeps_its_precision():
    model, _ = make("qwen2_moe", num_experts=6, moe_intermediate_size=64, shared_expert_intermediate_size=64)
    model.model.layers[0].mlp.other_router = torch.nn.Linear(128, 6)
    left = {entry.name.split(".")[-1]: entry.detail for entry in nb.optimize(model).left}
    assert left == {"shared_expert_gate": "router", "other_router": "router", "lm_head": "output head"}


def test_an_activation_is_told_by_its_values():
    model, inputs = make("mixtral")
    first, second = (layer.mlp.experts for layer in model.model.layers)
    first.act_fn, second.act_fn = torch.nn.Mish(), torch.nn.GELU("tanh")
    expected = tiny.run(model, inputs)
    report = nb.optimize(model)
    assert ["activation" in each.detail for each in report.left if each.kind == "experts"] == [True]
    assert second.arguments()["activation"] == "gelu_tanh"
    assert token_errors(tiny.run(model, inputs), expected).median() < 0.1

    first.act_fn, first.cap = torch.nn.SiLU(), 10.0
    first._apply_gate = lambda x: first.act_fn(x[:, :256].clamp(max=10)) * x[:, 256:].clamp(-10, 10)
    assert (source_of(first).activation, source_of(first).limit) == ("silu", 10)
    first.extra = torch.nn.Parameter(torch.ones(4))
    assert "extra" in source_of(first)


def test_examples_help_the_experts_that_they_reach():
    model, _ = make("mixtral", num_hidden_layers=1, intermediate_size=64)
    block = model.model.layers[0].mlp
    # Every token lies in a narrow cone, which the last expert's router points away from.
    mixing = torch.randn(12, 128)
    tokens = (torch.randn(1, 512, 12) + torch.eye(12)[0] * 6) @ mixing / 4
    block.gate.weight.data[3] = -mixing[0]
    expected, plain = block(tokens), copy.deepcopy(block)
    options = {"weight_format": "4bit", "input_format": None}
    nb.optimize(plain, **options)
    report = nb.optimize(block, example_inputs={"hidden_states": tokens}, **options)
    assert error(block(tokens), expected) < 0.7 * error(plain(tokens), expected)
    assert report.converted[0].error == pytest.approx(error(block(tokens), expected), rel=0.01)
    for name, stack in block.experts.quantized().items():
        assert torch.equal(stack.dequantize()[3], plain.experts.quantized()[name].dequantize()[3])


@pytest.mark.parametrize("weight_format", ["auto", "4bit"])
def test_a_layer_survives_copies_types_and_state_dicts(native, weight_format):
    (model, inputs), (other, _) = make("gpt_oss"), make("gpt_oss")
    for each in (model, other):
        nb.optimize(each, weight_format=weight_format, capture=False)
    other.load_state_dict(model.state_dict())
    torch.save(model, file := io.BytesIO())
    copies = model, other, copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    first, *others = (tiny.run(*tiny.place((each, inputs), native.device, torch.bfloat16)) for each in copies)
    assert all(torch.equal(first, each) for each in others)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_a_float_state_dict_is_quantized_as_it_loads(architecture):
    (model, inputs), (other, _) = make(architecture), make(architecture)
    nb.optimize(model)
    model.load_state_dict(other.state_dict())
    nb.optimize(other)
    assert torch.equal(tiny.run(model, inputs), tiny.run(other, inputs))


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_a_lora_on_experts_applies_before_and_after_optimize(architecture, tmp_path):
    model, inputs = make(architecture)
    twin, options = copy.deepcopy(model), {"input_format": None}
    first = next(name for name, _ in model.named_modules() if name.endswith("experts"))
    config = peft.LoraConfig(
        r=4, target_modules=["o_proj"], target_parameters=[f"{first}.gate_up_proj", f"{first}.down_proj"],
        init_lora_weights=False,
    )  # fmt: skip
    adapted = peft.get_peft_model(twin, config).eval()
    adapted.save_pretrained(tmp_path)
    expected = tiny.run(adapted, inputs)
    report = nb.optimize(adapted, **options)
    assert ["adapter" in each.detail for each in report.left if each.kind == "experts"] == [True]
    assert token_errors(tiny.run(adapted, inputs), expected).median() < 0.05

    nb.optimize(model, **options)
    with pytest.warns(UserWarning, match="experts back into floats"):
        adapted = peft.PeftModel.from_pretrained(model, tmp_path)
    assert len(layers_of(model)) == 1
    assert token_errors(tiny.run(adapted, inputs), expected).median() < 0.05
    nb.optimize(adapted.merge_and_unload(), **options)
    assert len(layers_of(model)) == 2
    assert token_errors(tiny.run(model, inputs), expected).median() < 0.05


def test_experts_take_the_format_of_a_state_dict_and_keep_it_under_a_cast():
    (model, inputs), (other, _) = make("gpt_oss"), make("gpt_oss")
    nb.optimize(model)
    for format in ("uint4_group", "int8_group"):
        nb.optimize(twin := copy.deepcopy(other), weight_format=format, rounding="nearest")
        model.load_state_dict(twin.state_dict())
        assert torch.equal(tiny.run(model.type(torch.float32), inputs), tiny.run(twin, inputs))


def test_offloading_moves_the_stacks(native):
    import accelerate

    model, inputs = tiny.place(make("qwen3_moe"), native.device, native.dtype)
    nb.optimize(model, capture=False)
    expected = tiny.run(model, inputs)
    accelerate.cpu_offload(model, torch.device(native.device))
    assert model.model.layers[0].mlp.experts.down_codes.is_meta
    assert torch.equal(tiny.run(model, inputs), expected)
