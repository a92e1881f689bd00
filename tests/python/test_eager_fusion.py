"""The eager fusions of norms, gates and RoPE. They are for GPUs, and are switched on for the CPU here."""

import copy
import functools
import re
import types

import pytest
import tiny
import torch
import torch.nn.functional as F
from measures import error
from torch import nn

import narrowbit as nb
from narrowbit.models import stand_ins
from narrowbit.models.normed import Normed
from narrowbit.models.views import KnownCode, is_sealed, view_of


def run(model, inputs, monkeypatch, devices):
    monkeypatch.setattr(stand_ins, "DEVICES", devices)
    with nb.trace() as calls:
        out = tiny.run(model, inputs)
    words = ("transform .* norm=", "gated", "rotate .* norm=", "rope=")
    return out, *(sum(bool(re.search(word, call.problem)) for call in calls) for word in words)


# How many norms of tokens, gates, norms of heads and RoPEs are fused.
FUSED = {
    "llama": [4, 2, 0, 4],
    "qwen3": [4, 2, 4, 4],
    "vit": [4, 0, 0, 0],
    "flux": [5, 0, 6, 4],
    "sd3": [7, 0, 8, 0],
    "wan": [3, 0, 2, 2],
}


@pytest.mark.parametrize("input_format", ["auto", None])
@pytest.mark.parametrize("name", FUSED)
def test_each_fusion_takes_one_call(native, monkeypatch, name, input_format):
    model, inputs = tiny.place(getattr(tiny, name)(), native.device, native.dtype)
    nb.optimize(model, input_format=input_format)
    expected, *counts = run(model, inputs, monkeypatch, ())
    assert not any(counts)
    with torch.inference_mode(input_format is None):
        out, *counts = run(model, inputs, monkeypatch, (native.device,))
    assert counts == FUSED[name]
    assert error(out, expected) < (0.08 if native.device == "cuda" else 5e-3 if input_format else 1e-5)


def test_hooks_run_and_see_the_right_values(monkeypatch):
    model, inputs = tiny.llama()
    nb.optimize(model, input_format=None)
    layer, seen = model.model.layers[0], []
    layer.input_layernorm.register_forward_hook(lambda _, __, out: seen.append(out))
    layer.mlp.up_proj.register_forward_pre_hook(lambda _, given: seen.append(given[0].clone()))
    expected = run(model, inputs, monkeypatch, ())[0]
    out, *counts = run(model, inputs, monkeypatch, ("cpu",))
    assert counts == [3, 1, 0, 4]
    assert max(error(out, expected), error(seen[2], seen[0]), error(seen[3], seen[1])) < 1e-5


class Watcher(nn.Module):
    def __init__(self, inner, see):
        super().__init__()
        self.inner, self.see = inner, see

    def forward(self, x):
        self.see(x)
        return self.inner(x)


def watch(how, attention, name, see):
    layer = getattr(attention, name)
    if how == "hook":
        layer.register_forward_hook(lambda _, given, __: see(given[0]))
    elif how == "pre-hook":
        layer.register_forward_pre_hook(lambda _, given: see(given[0]))
    elif how == "forward":
        layer.forward = Watcher(layer.forward, see).forward
    elif how == "wrapper":
        setattr(attention, name, Watcher(layer, see))
    else:
        earlier = attention.processor
        attention.processor = lambda own, x, *rest, **more: see(x) or earlier(own, x, *rest, **more)


WATCHED = {
    "llama": ("model.layers.0.self_attn", "q_proj"),
    "sd3": ("transformer_blocks.0.attn", "to_q"),
    "wan": ("blocks.0.attn1", "to_q"),
}


@pytest.mark.parametrize(
    ("name", "how"),
    [(name, how) for name in WATCHED for how in ("hook", "pre-hook", "forward", "wrapper")]
    + [("wan", "processor")],
)
def test_a_users_code_gets_ordinary_tensors(monkeypatch, name, how):
    model, inputs = getattr(tiny, name)()
    nb.optimize(model)
    seen = []
    watch(how, model.get_submodule(WATCHED[name][0]), WATCHED[name][1], seen.append)
    for devices in ((), ("cpu",)):
        run(model, inputs, monkeypatch, devices)
    assert type(seen[1]) is torch.Tensor
    assert error(torch.from_numpy(seen[1].numpy()), seen[0]) < 1e-5


def test_a_part_of_a_block_can_be_compiled(monkeypatch):
    model, inputs = tiny.llama()
    nb.optimize(model, input_format=None)
    expected = run(model, inputs, monkeypatch, ())[0]
    model.model.layers[0].mlp.compile(backend="eager", fullgraph=True)
    assert error(run(model, inputs, monkeypatch, ("cpu",))[0], expected) < 1e-5


@pytest.mark.parametrize("name", ["llama", "qwen3", "flux", "sd3", "wan"])
def test_the_libraries_own_blocks_are_sealed(name):
    model = getattr(tiny, name)()[0]
    nb.optimize(model)
    blocks = [each for each in model.modules() if type(each).__name__.endswith(("Block", "DecoderLayer"))]
    assert blocks
    assert all(map(is_sealed, blocks))


class GELU(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(x)


@pytest.mark.parametrize("devices", [(), ("cpu",)])
@pytest.mark.parametrize("part", ["attn", "mlp", "mlp.act", "a GELU of its own"])
def test_a_vit_whose_classes_were_patched_runs_the_patches(monkeypatch, part, devices):
    plain, inputs = tiny.vit()
    model = copy.deepcopy(plain)
    nb.optimize(model, input_format=None)
    plain.load_state_dict(
        {
            f"{name}.weight": each.dense_weight()
            for name, each in model.named_modules()
            if hasattr(each, "codes")
        },
        strict=False,
    )
    if part == "a GELU of its own":
        for block in (*plain.blocks, *model.blocks):
            block.mlp.act = GELU()
    else:
        monkeypatch.setattr(type(plain.blocks[0].get_submodule(part)), "forward", lambda _, x, **__: x * x)
    assert error(run(model, inputs, monkeypatch, devices)[0], tiny.run(plain, inputs)) < 1e-4


@pytest.mark.parametrize("decorate", [lambda function: function, torch.no_grad()])
@pytest.mark.parametrize(("part", "fused"), [("mlp", [4, 0]), ("input_layernorm", [0, 2])])
def test_a_forward_that_the_user_patches_in_runs(monkeypatch, part, fused, decorate):
    model, inputs = tiny.llama()
    nb.optimize(model, input_format=None)
    module = model.model.layers[0].get_submodule(part)
    patch = (
        (lambda mlp, x: mlp.down_proj(mlp.gate_proj(x) + mlp.up_proj(x)))
        if part == "mlp"
        else (lambda _, x: x * 9)
    )
    monkeypatch.setattr(type(module), "forward", decorate(patch))
    out, *counts = run(model, inputs, monkeypatch, ("cpu",))
    assert counts[:2] == fused
    assert error(out, run(model, inputs, monkeypatch, ())[0]) < 1e-5


@pytest.mark.parametrize("keep", [nn.Buffer, torch.clone])
def test_a_norms_weight_need_not_be_a_parameter(keep):
    norm = nn.LayerNorm(64, bias=False)
    del norm.weight
    norm.weight = keep(torch.randn(64))
    assert stand_ins.norm_of(norm, torch.ones(5, 64))[2] is norm.weight


def as_kernels_wraps(func):
    """What the `kernels` package makes of a function that a kernel from the Hub may replace."""
    closing = lambda _, *args: func(*args)  # noqa: E731
    forward = types.FunctionType(closing.__code__, {"__name__": "kernels.layer"}, closure=closing.__closure__)
    return type("Func", (nn.Module,), {"forward": forward})()


def test_a_rope_that_became_a_module_is_fused(monkeypatch):
    from transformers.models.llama import modeling_llama

    model, inputs = tiny.llama()
    nb.optimize(model, input_format=None)
    wrapped = as_kernels_wraps(modeling_llama.apply_rotary_pos_emb)
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", wrapped)
    assert run(model, inputs, monkeypatch, ("cpu",))[4] == 4


@pytest.mark.parametrize("wrap", [lambda function: function, torch.no_grad(), as_kernels_wraps])
def test_a_rope_that_the_user_patches_in_runs(monkeypatch, wrap):
    model, inputs = tiny.llama()
    nb.optimize(model, input_format=None)
    before = run(model, inputs, monkeypatch, ("cpu",))[0]
    monkeypatch.setattr(
        f"{type(model).__module__}.apply_rotary_pos_emb", wrap(lambda query, key, *_: (query, -key))
    )
    out, *counts = run(model, inputs, monkeypatch, ("cpu",))
    assert counts == [4, 2, 0, 0]
    assert error(out, before) > 1e-3


@pytest.mark.parametrize(
    "norm",
    [
        nn.RMSNorm(64),
        nn.LayerNorm((5, 64)),
        type("LayerNorm", (nn.LayerNorm,), {})(64),
        None,
    ],
)
def test_norms_that_are_not_known_run_as_they_are(norm):
    assert stand_ins.norm_of(norm, torch.ones(5, 64)) is None


@pytest.mark.parametrize("width", [3584, 1155])
def test_a_constant_row_is_normalised_to_zeros(native, width):
    input = native.put(torch.arange(128.0, 256.0)[:, None].repeat(1, width) * 64)
    norm = stand_ins.norm_of(nn.LayerNorm(width, elementwise_affine=False), input)
    assert not Normed(input, norm).floats().any()


def hooked(name):
    return lambda block: block.get_submodule(name).register_forward_hook(lambda *given: given[2] * 2)


def wrapped(block):
    earlier = block.mlp.forward
    block.mlp.forward = lambda x: earlier(x) * 2


# A change to each block, and whether the blocks still take their short way.
VIT_CHANGES = {
    "layer scale": (lambda block: setattr(block, "ls1", nn.Tanh()), True),
    "hooked identity": (hooked("ls2"), True),
    "hooked attention": (hooked("attn"), False),
    "hooked norm": (hooked("norm2"), False),
    "hooked layer": (hooked("mlp.fc2"), False),
    "hooked dropout": (hooked("attn.proj_drop"), False),
    "wrapped forward": (wrapped, False),
    "query norm": (lambda block: setattr(block.attn, "q_norm", nn.Tanh()), False),
    "gate": (lambda block: setattr(block.attn, "gate", nn.Linear(192, 192)), False),
    "another activation": (lambda block: setattr(block.mlp, "act", nn.Tanh()), False),
    "another attention": (lambda block: setattr(block, "attn", Mixer()), False),
    "live dropout": (lambda block: setattr(block.mlp, "drop2", nn.Dropout(1)), False),
}


class Mixer(nn.Module):
    def forward(self, x, **_):
        return x.flip(1)


@pytest.mark.parametrize("name", VIT_CHANGES)
def test_a_vit_block_that_was_changed_does_what_it_now_says(monkeypatch, name):
    model, inputs = tiny.vit()
    nb.optimize(model, input_format=None)
    change, short = VIT_CHANGES[name]
    for block in model.blocks:
        change(block)
    out, norms, *_ = run(model, inputs, monkeypatch, ("cpu",))
    assert norms == 4 * short
    assert error(out, run(model, inputs, monkeypatch, ())[0]) < 1e-5


def test_a_vit_block_keeps_its_mask_after_a_copy(monkeypatch):
    model, inputs = tiny.vit()
    nb.optimize(model, input_format=None)
    model = copy.deepcopy(model)
    assert run(model, inputs, monkeypatch, ("cpu",))[1] == 4
    inputs["attn_mask"] = torch.rand(17, 17) > 0.5
    out = run(model, inputs, monkeypatch, ("cpu",))[0]
    assert torch.equal(out, run(model, inputs, monkeypatch, ())[0])


def double(_module, _inputs, output):
    return output * 2


class OtherProcessor:
    def __call__(self, _attention, hidden, _context, _mask, rope):
        return hidden * rope[0][:, :, 0].repeat(1, 1, 2)


# A change to the block or to the inputs, and how many norms and RoPEs are still fused.
WAN_CHANGES = {
    "a time per token": (lambda _, inputs: inputs.update(timestep=torch.arange(48)[None]), 3, 2),
    "hooked norm": (lambda block, _: block.norm3.register_forward_hook(double), 0, 0),
    "hooked attention": (lambda block, _: block.attn1.register_forward_hook(double), 3, 0),
    "hooked key norm": (lambda block, _: block.attn1.norm_k.register_forward_hook(double), 3, 0),
    "hooked feed-forward": (lambda block, _: block.ffn.register_forward_hook(double), 3, 2),
    "another processor": (lambda block, _: block.attn1.set_processor(OtherProcessor()), 3, 0),
}


@pytest.mark.parametrize("name", WAN_CHANGES)
def test_a_wan_block_that_was_changed_does_what_it_now_says(monkeypatch, name):
    model, inputs = tiny.wan()
    nb.optimize(model, input_format=None)
    change, *expected = WAN_CHANGES[name]
    change(model.blocks[0], inputs)
    out, norms, _, _, ropes = run(model, inputs, monkeypatch, ("cpu",))
    assert [norms, ropes] == expected
    assert error(out, run(model, inputs, monkeypatch, ())[0]) < 1e-5


def test_a_swap_reaches_through_a_decorator_and_changes_only_the_view():
    def decorate(function):
        @functools.wraps(function)
        def doubled(*args):
            return 2 * function(*args)

        return doubled

    class Parent:
        @decorate
        def forward(self):
            return torch.pi

    view = view_of(parent := Parent(), {}, ("forward", (("torch", lambda _: types.SimpleNamespace(pi=3)),)))
    assert (view.forward(), parent.forward()) == (6, 2 * torch.pi)


def test_a_librarys_code_that_uses_a_new_name_is_not_known():
    name = f"{__name__}.Mixer"
    assert KnownCode(name, "flip roll").runs(Mixer())
    assert not KnownCode(name, "roll").runs(Mixer())
    assert not KnownCode(name, "flip").runs(type("Other", (Mixer,), {})())


def test_a_backward_pass_still_raises(monkeypatch):
    monkeypatch.setattr(stand_ins, "DEVICES", ("cpu",))
    model, inputs = tiny.vit()
    nb.optimize(model)
    with pytest.raises(RuntimeError, match="inference"):
        model(**inputs).sum().backward()


@pytest.mark.parametrize(
    "use",
    [
        lambda y, entry: y * entry + entry,
        lambda y, entry: (y + entry) * entry,
        lambda y, entry: y * entry * entry + entry + entry,
        lambda y, entry: torch.add(y, entry, alpha=2),
        lambda y, entry: y * entry[0] + 1,
        lambda y, entry: y * entry.double(),
        lambda y, entry: y.mul_(2) * entry,
        lambda y, entry: (y[:, 1:].zero_(), y + entry)[1],
    ],
)
def test_a_deferred_norm_acts_as_its_values(use):
    input, entry, weight = torch.randn(2, 5, 64), torch.randn(2, 1, 64), torch.randn(64)
    result = use(Normed(input, ("layer", 0.5, weight, None)), entry)
    assert error(result.clone(), use(F.layer_norm(input, (64,), weight, None, 0.5), entry)) < 1e-5


def test_a_layer_reads_a_deferred_norm_as_it_was_last_written():
    layer, input = nn.Linear(64, 16), torch.randn(2, 5, 64)
    nb.optimize(layer)
    normed = Normed(input, ("rms", 0.5, None, None))
    with torch.no_grad():
        assert error(layer(normed), layer(F.rms_norm(input, (64,), None, 0.5))) < 1e-3
        assert torch.equal(layer(normed.zero_()), layer.bias.expand(2, 5, 16))
