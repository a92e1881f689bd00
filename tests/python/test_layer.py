"""Optimized models among the tools around them: moves, copies, LoRA, offloading and compilers."""

import copy
import inspect
import io
import types

import accelerate
import pytest
import tiny
import torch
import torch.nn.functional as F
from measures import error
from torch import nn
from torch.nn.utils import prune

import narrowbit as nb

TO_Q = "transformer_blocks.0.attn.to_q"


def optimized(made, **options):
    nb.optimize(made[0], **options)
    return *made, tiny.run(*made)


def layer(**options):
    module = nn.Linear(64, 48)
    nb.optimize(module, **options)
    return module


@pytest.mark.parametrize("method", ["to", "type"])
def test_a_change_of_type_keeps_the_bits(method):
    module, input = layer(), torch.randn(3, 64)
    values, expected = module.quantized.dequantize(), module(input)
    getattr(module, method)(torch.bfloat16)
    assert torch.equal(module.quantized.dequantize(), values)
    assert module.weight.dtype == torch.bfloat16
    assert error(module(input.bfloat16()), expected) < 0.02


@pytest.mark.parametrize("start", ["cpu", "cuda"])
def test_moves_between_devices(cuda, start):
    model, inputs, expected = optimized(tiny.place(tiny.llama(), start, torch.bfloat16))
    for device in ("cuda", "cpu", "cuda", start):
        assert error(tiny.run(*tiny.place((model, inputs), device, torch.bfloat16)), expected) < 0.05


@pytest.mark.parametrize("name", ["llama", "flux"])
def test_copies_stand_alone(name):
    model, inputs, expected = optimized(getattr(tiny, name)())
    torch.save(model, file := io.BytesIO())
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert all(torch.equal(tiny.run(copied, inputs), expected) for copied in copies)


def test_a_state_dict_moves_between_back_ends(target):
    source, module = layer(), nn.Linear(64, 48).to(target.device, target.dtype)
    nb.optimize(module, weight_format="int8_row", backend=target.backend)
    module.load_state_dict(source.state_dict())
    back = layer()
    back.load_state_dict(copy.deepcopy(module).state_dict())
    assert torch.equal(back.quantized.dequantize(), source.quantized.dequantize())


def test_an_unturned_state_dict_brings_its_choice_of_inputs(native):
    source, module = (
        layer(**options).to(native.device, native.dtype) for options in ({"hadamard": False}, {})
    )
    module.load_state_dict(source.state_dict())
    assert module.settings.automatic_for == "int8_row"
    assert torch.equal(module(input := native.normal(40, 64)), source(input))


def test_a_model_that_is_moved_runs_as_one_that_was_optimized_there(cuda):
    model, inputs = tiny.place(tiny.llama(), "cuda", torch.bfloat16)
    moved, kernels = copy.deepcopy(model).cpu(), []
    for each in (model, moved):
        nb.optimize(each, capture=False)
        with nb.trace() as calls:
            tiny.run(each.cuda(), inputs)
        kernels.append([(call.kernel, call.problem) for call in calls])
    assert kernels[0] == kernels[1]
    assert all(
        "int8_row" in problem.partition("weight=")[0] or "input_format=int8_row" in problem
        for _, problem in kernels[1]
        if "weight=" in problem
    )


def test_inputs_stay_floats_on_a_card_that_takes_no_others_at_a_layers_sizes(monkeypatch):
    def check_linear(device, code, bits, tokens, format, group_size, rows, *rest):
        if rows % 8:
            raise nb.UnsupportedError("N is no multiple of 8")

    settings = layer(weight_format="4bit").settings
    monkeypatch.setattr("narrowbit.layers.settings._automatic_input", lambda *_: ("int8_row", 0))
    monkeypatch.setattr("narrowbit._C.check_linear", check_linear)
    on_a_card = types.SimpleNamespace(dtype=torch.bfloat16, is_cuda=True, get_device=lambda: 99)
    assert [settings.input_format_for(on_a_card, rows, 64) for rows in (48, 49)] == ["int8_row", None]


def test_a_float_state_dict_is_quantized():
    module, source = layer(), nn.Linear(64, 48)
    module.load_state_dict(source.state_dict())
    assert error(module.weight, source.weight) < 0.01
    with pytest.raises(RuntimeError, match="weight"):
        source.load_state_dict(module.state_dict(), strict=False)


def test_a_layer_that_keeps_its_floats_loads_codes_unless_it_is_tied():
    (model, inputs), (other, _) = tiny.llama(), tiny.llama()
    nb.optimize(other, weight_format="fp8_row", include="lm_head")
    other.lm_head.weight.data += torch.randn(96, 1) * torch.randn(128)
    nb.optimize(model)
    model = copy.deepcopy(model)
    model.load_state_dict(other.state_dict())
    assert type(model.lm_head) is nn.Linear
    assert error(tiny.run(model, inputs), tiny.run(other, inputs)) < 1e-5
    nb.optimize(tied := tiny.llama(tie_word_embeddings=True)[0])
    with pytest.raises(RuntimeError, match="lm_head"):
        tied.load_state_dict(other.state_dict())


def test_gpt2s_float_weights_are_not_taken_transposed():
    (model, inputs), (other, _) = tiny.gpt2(), tiny.gpt2()
    nb.optimize(model)
    model.load_state_dict(other.state_dict())
    assert error(tiny.run(model, inputs), tiny.run(other, inputs)) < 0.02


def test_gpt2s_layer_keeps_a_change_of_any_rank_beside_its_codes(monkeypatch, tmp_path):
    monkeypatch.setattr("narrowbit.layers.weight._RANK_LIMIT", 16)
    model, inputs = tiny.gpt2()
    nb.optimize(model)
    square, weight = model.transformer.h[0].attn.c_proj, torch.randn(128, 128)
    square.weight.data = weight
    assert error(square.weight, weight) < 1e-6
    nb.save(model, tmp_path)
    assert error(tiny.run(nb.from_pretrained(tmp_path), inputs), tiny.run(model, inputs)) < 1e-5


@pytest.mark.parametrize("assign", [False, True])
def test_a_layer_takes_the_format_of_a_state_dict(target, assign):
    def placed(**options):
        module = nn.Linear(64, 48).to(target.device, target.dtype)
        nb.optimize(module, backend=target.backend, **options)
        return module

    module, input = placed(), target.normal(40, 64)
    for format in ("fp8_row", "4bit", "nvfp4", "int4_group:32", "auto"):
        source = placed(weight_format=format)
        module.load_state_dict(source.state_dict(), assign=assign)
        assert (module.spelling, module.settings) == (source.spelling, source.settings)
        assert module.state_dict().keys() == source.state_dict().keys()
        assert torch.equal(module(input), source(input))


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state.pop("weight"),
        lambda state: state.pop("scales"),
        lambda state: state.update(codes=state["codes"][:-1]),
        lambda state: state.update(scales=state["scales"].float()),
        lambda state: state.update(input_order=torch.randperm(64, dtype=torch.int32)),
    ],
)
def test_codes_whose_meaning_is_in_doubt_are_refused(change):
    module, state, input = layer(), layer(hadamard=False).state_dict(), torch.randn(3, 64)
    expected = module(input)
    change(state)
    with pytest.raises(RuntimeError, match="does not fit"):
        module.load_state_dict(state, strict=False)
    assert torch.equal(module(input), expected)


def test_an_offloaded_layer_refuses_a_state_dict():
    module, input = layer(), torch.randn(3, 64)
    expected = module(input)
    accelerate.cpu_offload(module, torch.device("cpu"))
    with pytest.raises(RuntimeError, match="before offloading"):
        module.load_state_dict(layer(hadamard=False).state_dict())
    assert torch.equal(module(input), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parents_may_read_the_weight(mode):
    module, input = layer(), torch.randn(3, 64)
    values = module.quantized.dequantize()
    with mode():
        assert (module.weight.shape, module.weight.dtype) == ((48, 64), torch.float32)
        assert torch.equal(
            torch.cat([module.weight.data, module.weight[:2]]), torch.cat([values, values[:2]])
        )
        assert torch.equal(input @ module.weight.T, input @ values.T)
        assert torch.equal(F.linear(input, module.weight, module.bias), module(input))


@pytest.mark.parametrize(
    "write",
    [lambda weight: weight.abs_(), lambda weight: weight[0].zero_(), lambda weight: weight.data.normal_()],
)
def test_a_write_that_cannot_be_kept_raises(write):
    with pytest.raises(RuntimeError, match="quantized weight"):
        write(layer().weight)


def test_a_weight_is_scaled_in_place_as_rwkv_does():
    module, input = layer(), torch.randn(3, 64)
    values, expected = module.quantized.dequantize(), module(input)
    assert torch.equal(module.weight.div_(1), values)
    assert torch.equal(module(input), expected)
    module.weight.data *= 4
    module.weight.div_(2)
    assert error(module(input), F.linear(input, 2 * values, module.bias)) < 0.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_low_rank_change_is_kept_and_undone(dtype):
    module, change = layer().to(dtype), (torch.randn(48, 4) @ torch.randn(4, 64) * 1e-4).to(dtype)
    module.weight.data += change
    assert module.correction_up.shape == (48, 4)
    assert error(module.correction_up.float() @ module.correction_down.float(), change) < 0.01
    module.weight.data -= change
    assert module.correction_up is None


def test_data_that_was_kept_restores_the_weight():
    module, input, change = layer(), torch.randn(3, 64), torch.randn(48, 1) * torch.randn(64)
    expected, weight, kept = module(input), module.weight, module.weight.data
    module.weight.data = kept + change
    assert error(weight - kept, change) < 1e-4
    module.weight.data = kept
    assert torch.equal(module(input), expected)


def test_a_change_under_autocast():
    module, change = layer(), torch.randn(48, 2) @ torch.randn(2, 64)
    expected = module.weight + change
    with torch.autocast("cpu"):
        module.weight.data += change
        assert error(module.weight, expected) < 1e-5


@pytest.mark.parametrize("rank", [5, 16])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_kept_change_is_multiplied(native, rank, compiled):
    module, input = nn.Linear(256, 128).to(native.device, native.dtype), native.normal(200, 256)
    nb.optimize(module)
    module.weight.data += native.normal(128, rank) @ native.normal(rank, 256) / 100
    with nb.trace() as calls, torch.no_grad():
        out = (torch.compile(module, backend="eager", fullgraph=True) if compiled else module)(input)
    assert error(out, F.linear(input, module.dense_weight(), module.bias)) < 0.015
    assert ("rank" in calls[-1].problem) == (native.device == "cuda" and rank == 16 and not compiled)


def test_a_change_below_the_weights_rounding_is_kept_as_floats_keep_it():
    module = nn.Linear(256, 256, dtype=torch.bfloat16)
    nb.optimize(module)
    change = torch.randn(256, 16) @ torch.randn(16, 256)
    change *= 0.003 * module.weight.float().norm() / change.norm()
    module.weight.data.copy_(module.weight.data.clone() + change.bfloat16())
    kept = module.correction_up.float() @ module.correction_down.float()
    assert module.correction_up.shape == (256, 16)
    assert (kept * change).sum() / change.square().sum() > 0.85


@pytest.mark.parametrize("write", ["add", "assign"])
def test_a_change_of_full_rank_gives_a_float_layer(write):
    module, input, change = nn.Linear(640, 640), torch.randn(3, 640), torch.randn(640, 640) * 1e-4
    nb.optimize(module)
    accelerate.hooks.add_hook_to_module(module, accelerate.hooks.ModelHook())
    expected = module.weight + change
    with pytest.warns(UserWarning, match="optimize again"):
        if write == "add":
            module.weight.data += change
        else:
            module.weight.data = expected
    assert type(module) is nn.Linear
    assert set(module.state_dict()) == {"weight", "bias"}
    assert error(module(input), F.linear(input, expected, module.bias)) < 1e-6
    assert len(nb.optimize(module).converted) == 1


def test_a_bias_that_is_pruned_later():
    module, input = layer(), torch.randn(3, 64)
    product = module(input) - module.bias
    prune.l1_unstructured(module, "bias", 0.5)
    assert error(module(input), product + module.bias_orig * module.bias_mask) < 1e-6


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_inputs(layout):
    module, parts = layer(), [torch.randn(9, 64), torch.randn(6, 64)]
    nested = torch.nested.nested_tensor(parts, layout=layout)
    with torch.no_grad():
        out = module(nested) + nested.narrow(-1, 0, 48) * 0 if layout == torch.jagged else module(nested)
    assert error(torch.cat(out.unbind()), module(torch.cat(parts))) < 1e-5


def lora(*layers):
    return {
        f"transformer.{name}.lora_{side}.weight": torch.randn(shape) / 4
        for name, rows in layers
        for side, shape in (("A", (4, 128)), ("B", (rows, 4)))
    }


@pytest.mark.parametrize("safe_fusing", [False, True])
def test_lora_through_a_pipeline(native, safe_fusing):
    pipeline, inputs = tiny.place(tiny.flux_pipeline(), native.device, native.dtype)
    weights = lora(
        (TO_Q, 128), ("transformer_blocks.0.ff.net.0.proj", 512), ("transformer_blocks.0.norm1.linear", 768)
    )
    reference = copy.deepcopy(pipeline)
    reference.load_lora_weights(dict(weights))
    nb.optimize(pipeline)
    plain, expected = tiny.run(pipeline, inputs), tiny.run(reference, inputs)
    allowed = 0.2 * error(plain, expected)

    pipeline.load_lora_weights(dict(weights))
    assert error(tiny.run(pipeline, inputs), expected) < allowed
    pipeline.unload_lora_weights()
    assert torch.equal(tiny.run(pipeline, inputs), plain)

    pipeline.load_lora_weights(dict(weights))
    pipeline.fuse_lora(safe_fusing=safe_fusing)
    assert pipeline.transformer.get_submodule(TO_Q).base_layer.correction_up.shape == (128, 4)
    assert error(tiny.run(pipeline, inputs), expected) < allowed
    pipeline.unfuse_lora()
    pipeline.unload_lora_weights()
    assert error(tiny.run(pipeline, inputs), plain) < allowed


def test_optimizing_with_a_lora_loaded():
    pipeline, inputs = tiny.flux_pipeline()
    pipeline.load_lora_weights(lora((TO_Q, 128)))
    expected = tiny.run(pipeline, inputs)
    nb.optimize(pipeline)
    adapted = pipeline.transformer.get_submodule(TO_Q)
    assert isinstance(adapted.base_layer, nb.QuantizedLinear)
    assert all(type(module) is nn.Linear for module in adapted.lora_A.values())
    assert error(tiny.run(pipeline, inputs), expected) < 0.02


OFFLOADS = {
    "model": lambda pipeline, device: pipeline.enable_model_cpu_offload(device=device),
    "sequential": lambda pipeline, device: (
        pipeline.enable_sequential_cpu_offload()
        if device == "cuda"
        else accelerate.cpu_offload(pipeline.transformer)
    ),
    "blocks": lambda pipeline, device: pipeline.transformer.enable_group_offload(
        torch.device(device), num_blocks_per_group=1
    ),
    "leaves": lambda pipeline, device: pipeline.transformer.enable_group_offload(
        torch.device(device), offload_type="leaf_level"
    ),
}


@pytest.mark.parametrize("offload", OFFLOADS)
@pytest.mark.parametrize("told", [True, False])
def test_offloading(native, offload, told):
    pipeline, inputs = tiny.place(tiny.flux_pipeline(), "cpu", native.dtype)
    nb.optimize(pipeline, device=native.device if told else None)
    resident, inputs = tiny.place((copy.deepcopy(pipeline), inputs), native.device, native.dtype)
    OFFLOADS[offload](pipeline, native.device)
    for _ in range(2):
        assert error(tiny.run(pipeline, inputs), tiny.run(resident, inputs)) < 2 * native.tolerance
    assert not any(parameter.is_cuda for parameter in pipeline.transformer.parameters())


@pytest.mark.parametrize("name", ["llama", "gpt2", "vit", "flux"])
def test_hooks_run_and_change_nothing(name):
    model, inputs, expected = optimized(getattr(tiny, name)())
    layers, seen = [module for module in model.modules() if isinstance(module, nb.QuantizedLinear)], []
    for module in layers:
        module.register_forward_hook(lambda module, *_: seen.append(module))
    assert torch.equal(tiny.run(model, inputs), expected)
    assert len(seen) == len(layers)


def test_forward_keeps_its_signature():
    model = tiny.flux()[0]
    attention = model.transformer_blocks[0].attn
    signature = inspect.signature(attention.forward)
    nb.optimize(model)
    assert inspect.signature(attention.forward) == signature


@pytest.mark.parametrize("name", ["llama", "vit", "flux"])
def test_an_optimized_model_compiles_whole(native, name):
    model, inputs = tiny.place(getattr(tiny, name)(), native.device, native.dtype)
    nb.optimize(model, capture=False)
    with nb.trace() as eager_calls:
        expected = tiny.run(model, inputs)
    with nb.trace() as calls:
        out = tiny.run(torch.compile(model, backend="eager", fullgraph=True), inputs)
    assert [call.op for call in calls] == [call.op for call in eager_calls]
    assert error(out, expected) < (0.05 if native.device == "cuda" else 5e-3)


def test_an_optimized_model_exports():
    model, inputs, expected = optimized(tiny.vit())
    program = torch.export.export(model, (), inputs)
    assert sum("narrowbit" in str(node.target) for node in program.graph.nodes) == 10
    assert error(tiny.run(program.module(), inputs), expected) < 5e-3
