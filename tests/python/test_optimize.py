"""What `optimize` converts, what it leaves, and its arguments."""

import contextlib
import copy
import inspect
import warnings
import weakref
from collections import Counter

import pytest
import tiny
import torch
import torch.nn.functional as F
from measures import FORMATS, error
from torch import nn
from torch.nn.utils import prune

import narrowbit as nb
from narrowbit.convert.rounding import round_weight

# How many layers convert, and how many attention calls a forward pass makes.
MODELS = {
    "llama": (14, 2),
    "qwen3": (14, 2),
    "gpt2": (8, 2),
    "falcon": (8, 2),
    "t5": (14, 3),
    "vit": (8, 2),
    "flux": (17, 2),
    "sd3": (21, 2),
    "wan": (10, 2),
}


def count(calls):
    return Counter(call.op for call in calls)


def mlp(width=64):
    return nn.Sequential(
        nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)
    )


def reasons(report):
    return {entry.name: entry.detail for entry in report.left}


@pytest.mark.parametrize("name", MODELS)
def test_models_run_on_our_kernels(target, name):
    model, inputs = tiny.place(getattr(tiny, name)(), target.device, target.dtype)
    expected = tiny.run(model, inputs)
    report = nb.optimize(model, backend=target.backend, strict=True, capture=False)
    with nb.trace() as calls:
        out = tiny.run(model, inputs)
    layers, attention = MODELS[name]
    if name == "t5" and not hasattr(inspect.getmodule(model), "ALL_ATTENTION_FUNCTIONS"):
        attention = 0  # early in transformers 5 it is written out
    assert (count(calls)["linear"], count(calls)["attention"]) == (layers, attention)
    assert {call.backend for call in calls} == {target.backend}
    assert out.dtype == expected.dtype
    assert error(out, expected) < (0.08 if target.backend == "cuda" else 0.02)
    if target.backend != "vulkan":
        assert report.bytes_after == sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize("name", ["flux", "sd3", "wan", "vit", "llama", "qwen3"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_models(native, name, dtype):
    model, inputs = tiny.place(getattr(tiny, name)(), native.device, dtype)
    expected = tiny.run(model, inputs)
    nb.optimize(model, strict=True)
    assert error(tiny.run(model, inputs), expected) < 0.08


@pytest.mark.parametrize("format", FORMATS)
def test_every_weight_format(native, format):
    model, input = mlp(128).to(native.device, native.dtype), native.normal(40, 128)
    expected = model(input)
    nb.optimize(model, weight_format=format, strict=True)
    assert model[0].quantized.format == format
    assert error(model(input), expected) < (0.25 if "4" in format else 0.08)


def test_fp8_inputs_get_weights_that_they_can_meet():
    report = nb.optimize(mlp(), input_format="fp8_row", strict=True)
    assert {entry.detail for entry in report.converted} == {"fp8_row weights, fp8_row inputs"}


def test_the_report_is_a_short_table():
    report = nb.optimize(tiny.llama()[0])
    text = str(report)
    assert len(text.splitlines()) < 12
    assert all(word in text for word in ("int8_row", "lm_head", "output head", "MB", "model.layers.*"))
    assert 0.9 < report.converted_share < 0.95
    assert report.bytes_after < 0.35 * report.bytes_before


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_softcaps_windows_and_sinks_are_kept(native, name):
    model, inputs = tiny.place(getattr(tiny, name)(), native.device, native.dtype)
    expected = tiny.run(model, inputs)
    report = nb.optimize(model, weight_format=None, strict=True)
    with nb.trace() as calls:
        assert error(tiny.run(model, inputs), expected) < 4 * native.tolerance
    assert count(calls) == {"attention": 2}
    assert any(entry.kind == "experts" for entry in report.left) == (name == "gpt_oss")


@pytest.mark.parametrize(
    ("make", "converted"),
    [
        (tiny.deepseek_v32, [1]),
        (lambda: tiny.deepseek_v32(attn_implementation="eager"), [0, 1]),  # by transformers' version
        (tiny.deepseek_v4, [0]),
    ],
)
@tiny.needs("deepseek_v32", "deepseek_v4")
def test_models_that_build_masks_for_their_implementation_keep_them(make, converted):
    model, inputs = make()
    expected = tiny.run(model, inputs)
    report = nb.optimize(model, weight_format=None, strict=True)
    with nb.trace() as calls:
        assert error(tiny.run(model, inputs), expected) < 1e-5
    assert len(calls) == len(report.converted) in converted


@pytest.mark.parametrize("cache", [None, "dynamic", "static"])
def test_left_padding(native, cache):
    model, inputs = tiny.place(tiny.llama(pad_token_id=0), native.device, native.dtype)
    real = torch.ones_like(inputs["input_ids"])
    real[0, :3] = 0

    @torch.no_grad()
    def logits():
        import transformers

        if cache is None:
            return model(**inputs, attention_mask=real, use_cache=False).logits[real.bool()]
        past = (
            transformers.StaticCache(model.config, 32) if cache == "static" else transformers.DynamicCache()
        )
        first = model(inputs["input_ids"][:, :-1], attention_mask=real[:, :-1], past_key_values=past).logits
        last = model(inputs["input_ids"][:, -1:], attention_mask=real, past_key_values=past).logits
        return torch.cat([first, last], 1)[real.bool()]

    expected = logits()
    nb.optimize(model, weight_format=None, strict=True)
    assert error(logits(), expected) < 4 * native.tolerance


def test_generate():
    model, inputs = tiny.llama()
    options = {
        "max_new_tokens": 4,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    expected = model.generate(**inputs, **options).logits[0]
    nb.optimize(model)
    with nb.trace() as calls:
        assert error(model.generate(**inputs, **options).logits[0], expected) < 0.02
    assert count(calls)["attention"] == 8


def test_a_model_that_shares_the_configuration_is_unaffected():
    model, inputs = tiny.llama()
    other = type(model)(model.config).eval()
    expected = tiny.run(other, inputs)
    nb.optimize(model, attention="fp8")
    assert torch.equal(tiny.run(other, inputs), expected)


def test_pytorchs_encoder():
    layer = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)
    model, inputs = nn.TransformerEncoder(layer, 2).eval(), {"src": torch.randn(2, 9, 64)}
    expected = tiny.run(model, inputs)
    nb.optimize(model)
    with nb.trace() as calls:
        assert error(tiny.run(model, inputs), expected) < 0.02
    assert count(calls) == {"linear": 4}


def attend(heads, mask):
    return F.scaled_dot_product_attention(heads, heads, heads, attn_mask=mask)


class Mixer(nn.Module):
    def forward(self, heads, mask=None):
        return attend(heads, mask)


def test_any_module_that_calls_sdpa_and_the_recipe_override():
    model, heads = Mixer(), torch.randn(1, 2, 40, 32)
    expected = model(heads)
    nb.optimize(model, attention="int8")
    for call in (model, torch.compile(model, backend="eager", fullgraph=True)):
        assert 1e-3 < error(call(heads), expected) < 0.05
        with nb.recipe("exact"):
            assert error(call(heads), expected) < 1e-5
        assert error(call(heads), expected) > 1e-3
    with nb.trace() as calls:
        attend(heads, None)
    assert calls == []


def test_attention_that_no_kernel_takes():
    model, heads = Mixer(), torch.randn(1, 2, 9, 320)
    expected = model(heads)
    nb.optimize(model, attention="int8")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch.equal(model(heads), expected)
        model(heads)
    assert len(caught) == 1
    nb.optimize(model, attention="int8", strict=True)
    with pytest.raises(nb.UnsupportedError):
        model(heads)
    assert torch._C._len_torch_function_stack() == 0


def test_a_layer_that_no_kernel_takes():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8).double())
    with pytest.raises(nb.UnsupportedError, match="float64"):
        nb.optimize(model, strict=True)
    assert type(model[0]) is nn.Linear
    assert "float64" in reasons(nb.optimize(model))["1"]


def test_layers_with_a_meaning_of_their_own_are_left():
    class Scaled(nn.Linear):
        def forward(self, input):
            return 2 * super().forward(input)

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    pruned, buffered, labelled = prune.random_unstructured(nn.Linear(8, 8), "bias", 0.5), *mlp(8)[:3:2]
    del buffered.bias
    buffered.register_buffer("bias", torch.ones(8))
    labelled.scales = [1, 2]
    layers = Scaled(8, 8), normed, pruned, buffered, labelled, nn.Linear(8, 8, device="meta")
    assert nb.optimize(nn.Sequential(*layers)).converted == ()


@pytest.mark.parametrize("member", ["forward", "__call__", "project", "reset_parameters"])
def test_a_subclass_is_converted_only_if_it_loses_nothing(member, tmp_path):
    model = nn.Sequential(type("Own", (nn.Linear,), {member: lambda *_: None})(8, 8))
    nb.optimize(plain := nn.Sequential(nn.Linear(8, 8)))
    nb.save(plain, tmp_path)
    if member == "reset_parameters":
        nb.load(copy.deepcopy(model), tmp_path)
        assert nb.optimize(model).left == ()
        return
    assert reasons(nb.optimize(model)) == {"0": f"Own has its own {member}"}
    with pytest.raises(ValueError, match=rf"0\.weight is quantized .* Own has its own {member}"):
        nb.load(model, tmp_path)


def test_a_forward_that_is_replaced_for_all_layers_is_kept(monkeypatch):
    monkeypatch.setattr(nn.Linear, "forward", lambda self, input: 2 * F.linear(input, self.weight))
    assert [entry.detail for entry in nb.optimize(nn.Linear(32, 32)).left] == ["Linear.forward is replaced"]


def test_the_report_says_which_attention_reaches_our_kernels():
    from diffusers.models.attention_processor import MochiAttention, MochiAttnProcessor2_0

    model, inputs = tiny.falcon(attn_implementation="eager")
    report = nb.optimize(model, weight_format=None)
    with nb.trace() as calls:
        tiny.run(model, inputs)
    assert len(calls) == len(report.converted)
    assert nb.optimize(MochiAttention(64, 64, MochiAttnProcessor2_0())).left == ()


def test_shared_layers_weights_and_hooks():
    first, second, seen = nn.Linear(64, 64), nn.Linear(64, 64), []
    second.weight = first.weight
    first.register_forward_hook(lambda *_: seen.append(1))
    model = nn.Sequential(first, second, first)
    report = nb.optimize(model)
    model(torch.ones(64))
    assert model[0] is model[2] is first
    assert first.codes is second.codes
    assert len(seen) == 2
    assert report.bytes_after == sum(parameter.nbytes for parameter in model.parameters())


def snapshot(model):
    return [
        (type(module), set(vars(module)), list(map(id, module.parameters(False))))
        for module in model.modules()
    ]


def test_dry_run_and_failure_change_nothing():
    model, inputs = tiny.llama()
    before = snapshot(model)
    dry = nb.optimize(model, dry_run=True)
    nb.optimize(model, dry_run=True, example_inputs=inputs)

    def fail_once_converted(module, _):
        if isinstance(module, nb.QuantizedLinear):
            raise MemoryError

    with (
        model.model.layers[1].mlp.down_proj.register_forward_pre_hook(fail_once_converted),
        pytest.raises(MemoryError),
    ):
        nb.optimize(model, example_inputs=inputs)
    assert snapshot(model) == before
    assert model.config._attn_implementation == "sdpa"
    real = nb.optimize(model)
    assert (real.entries, real.bytes_after) == (dry.entries, dry.bytes_after)


@pytest.mark.parametrize(
    ("name", "gigabytes"), [("FluxTransformer2DModel", 7), ("QwenImageTransformer2DModel", 12)]
)
def test_whole_image_models_fit_in_four_bits(name, gigabytes):
    import diffusers

    with torch.device("meta"):
        model = getattr(diffusers, name)().bfloat16()
    report = nb.optimize(model, weight_format="4bit", include=["*blocks*"], dry_run=True)
    assert 0.9 * gigabytes < report.bytes_after / 1e9 < gigabytes


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("calibrated", [False, True])
def test_a_head_can_be_included(native, tied, calibrated):
    model, inputs = tiny.place(tiny.llama(tie_word_embeddings=tied), native.device, native.dtype)
    expected, embeddings = tiny.run(model, inputs), model.model.embed_tokens.weight.clone()
    options = {"example_inputs": inputs, "rounding": "compensated"} if calibrated else {}
    report = nb.optimize(model, include="lm_head", capture=False, **options)
    assert isinstance(model.lm_head, nb.QuantizedLinear)
    assert torch.equal(model.model.embed_tokens.weight, embeddings)
    assert error(tiny.run(model, inputs), expected) < 0.03
    assert report.bytes_after == sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize("room", [1, 0])
def test_floats_are_freed_when_memory_runs_out(monkeypatch, room):
    model, input = mlp(), torch.randn(4, 64)
    expected, floats, made = model(input).detach(), [weakref.ref(each.weight) for each in model[::2]], []

    def quantize(*args):
        """Has room for one layer's codes, and for `room` more with each float weight that is freed."""
        if len(made) >= 1 + room * sum(weight() is None for weight in floats):
            raise torch.OutOfMemoryError
        made.append(nb.quantize(*args))
        return made[-1]

    monkeypatch.setattr("narrowbit.convert.conversion.quantize", quantize)
    with contextlib.nullcontext() if room else pytest.raises(torch.OutOfMemoryError):
        nb.optimize(model)
    assert [isinstance(each, nb.QuantizedLinear) for each in model[::2]] == [True, room, room]
    assert error(model(input), expected) < 0.02


def test_floats_are_freed_while_compensating(monkeypatch):
    model, input = mlp(), torch.randn(200, 64)
    floats, made = [weakref.ref(each.weight) for each in model[::2]], []
    whole = nb.optimize(copy.deepcopy(model), weight_format="4bit", example_inputs={"input": input})

    def rounded(*args, **options):
        if len(made) > sum(weight() is None for weight in floats):
            raise torch.OutOfMemoryError
        made.append(round_weight(*args, **options))
        return made[-1]

    monkeypatch.setattr("narrowbit.convert.conversion.round_weight", rounded)
    for options in ({"dry_run": True}, {"max_error": 1}):
        with pytest.raises(torch.OutOfMemoryError):
            nb.optimize(model, weight_format="4bit", example_inputs={"input": input}, **options)
        assert {type(each) for each in model[::2]} == {nn.Linear}
        made.clear()
    assert nb.optimize(model, weight_format="4bit", example_inputs={"input": input}) == whole


def test_optimizing_twice():
    model, inputs = tiny.flux()
    nb.optimize(model)
    expected = tiny.run(model, inputs)
    assert "already int8_row" in reasons(nb.optimize(model)).values()
    assert torch.equal(tiny.run(model, inputs), expected)


def test_max_error_leaves_the_worst_layers():
    model, input = mlp(), torch.randn(50, 64)
    with torch.no_grad():  # an outlier that meets only zeros, and ruins its row's scale
        model[2].weight[:, 0], model[0].weight[0], model[0].bias[0] = 30, 0, 0
    expected = model(input)
    free = nb.optimize(copy.deepcopy(model), example_inputs=[{"input": input}])
    assert max(free.entries, key=lambda entry: entry.error).name == "2"
    assert free.output_error > 0.05
    report = nb.optimize(model, example_inputs={"input": input}, max_error=0.02)
    assert list(reasons(report)) == ["2"]
    assert error(model(input), expected) == pytest.approx(report.output_error, rel=1e-3)
    assert report.output_error <= 0.02
    assert model.training


def test_max_error_can_leave_attention():
    report = nb.optimize(
        Mixer(), attention="fp8", example_inputs={"heads": torch.randn(1, 2, 40, 32)}, max_error=1e-4
    )
    assert (report.converted, report.output_error) == ((), 0)


@pytest.mark.parametrize(
    ("options", "exception"),
    [
        ({"weight_format": "int3"}, ValueError),
        ({"input_format": "int3"}, ValueError),
        ({"attention": "flash"}, ValueError),
        ({"accumulate": "slow"}, ValueError),
        ({"backend": "metal"}, ValueError),
        ({"group_size": 32}, ValueError),
        ({"max_error": 0.1}, ValueError),
        ({"skip": [3]}, TypeError),
        ({"include": 3}, TypeError),
        ({"weight_format": False}, TypeError),
        ({"hadamard": 48}, ValueError),
        ({"hadamard": 64.0}, ValueError),
        ({"hadamard": 128}, ValueError),
        ({"capture": "yes"}, ValueError),
        ({"example_inputs": (torch.ones(64),)}, TypeError),
    ],
)
def test_errors_name_the_argument(options, exception):
    with pytest.raises(exception, match=next(iter(options))):
        nb.optimize(mlp(), **options)


def test_a_glob_that_names_nothing_warns():
    with pytest.warns(UserWarning, match="decoder"):
        nb.optimize(mlp(), skip="decoder*")
