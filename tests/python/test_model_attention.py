"""An optimized model's attention does all that the model asks for, or is left."""

import contextlib
import copy
import gc
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from measures import error
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention.bias import causal_lower_right
from torch.overrides import TorchFunctionMode

import narrowbit as nb


def with_optimized(made, **options):
    model, inputs = made
    nb.optimize(ours := copy.deepcopy(model), **{"weight_format": None, "attention": "exact"} | options)
    return model, ours, inputs


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="eager", fullgraph=True)


@torch.no_grad()
@pytest.mark.parametrize("name", ["llama", "gemma3"])
@pytest.mark.parametrize("rows", [1, 2])
def test_packed_texts_do_not_see_each_other(native, name, rows):
    model, ours, inputs = with_optimized(tiny.place(getattr(tiny, name)(), native.device, native.dtype))
    tokens, lengths = inputs["input_ids"][:rows], [9, 1, 14, 20, 4][: 1 + 2 * rows]
    expected = torch.cat([model(text[None]).logits[0] for text in tokens.flatten().split(lengths)])
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=native.device)
    places = torch.cat([torch.arange(length) for length in lengths]).view(rows, -1).to(native.device)
    # With a cache, transformers finds no packing in the positions, and builds no mask for it.
    packed = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "position_ids": places, "use_cache": True}
    for options in (packed, packed | {"use_cache": False}, {"position_ids": places, "use_cache": False}):
        with nb.trace() as calls:
            assert error(ours(tokens, **options).logits.flatten(0, 1), expected) < 4 * native.tolerance
        assert ["packed=1" in call.problem for call in calls if call.op == "attention"] == [True, True]


@torch.no_grad()
@pytest.mark.parametrize("blockwise", [False, True])
def test_a_sliding_window_needs_no_mask_unless_there_is_padding(blockwise):
    model, ours, inputs = with_optimized(tiny.gemma3())
    for layer in ours.model.layers if blockwise else ():
        layer.compile(backend="eager", fullgraph=True)
    for padding in (0, 3, 0):
        real = torch.ones_like(inputs["input_ids"])
        real[0, :padding] = 0
        with nb.trace() as calls:
            found, expected = (each(**inputs, attention_mask=real, use_cache=False) for each in (ours, model))
        assert error(found.logits[real.bool()], expected.logits[real.bool()]) < 1e-5
        assert [("left=7" in call.problem, "mask" in call.problem) for call in calls] == [
            (not padding, bool(padding))
        ] * 2


def test_generating_past_a_sliding_window():
    model, ours, inputs = with_optimized(tiny.gemma3())
    options = {
        "max_new_tokens": 3,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    found, expected = (torch.stack(each.generate(**inputs, **options).logits) for each in (ours, model))
    assert error(found, expected) < 1e-5


def test_an_unknown_option_leaves_the_call():
    model, ours, inputs = with_optimized(tiny.llama())
    inputs["block_weights"] = torch.ones(2)
    with nb.trace() as calls, pytest.warns(UserWarning, match="block_weights"):
        assert torch.equal(tiny.run(ours, inputs), tiny.run(model, inputs))
    assert torch.equal(tiny.run(compiled(ours), inputs), tiny.run(model, inputs))
    assert calls == []
    nb.optimize(ours, weight_format=None, strict=True)
    with pytest.raises(nb.UnsupportedError, match="block_weights"):
        tiny.run(ours, inputs)


@torch.no_grad()
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_attention_weights_and_skipped_modules_use_the_models_own_attention(name):
    model, ours, inputs = with_optimized(getattr(tiny, name)(), skip="*.0.self_attn")
    assert error(tiny.run(ours, inputs), tiny.run(model, inputs)) < 1e-5
    with pytest.warns(UserWarning, match="output_attentions"):
        found, expected = (each(**inputs, output_attentions=True).attentions for each in (ours, model))
    assert error(torch.stack(found), torch.stack(expected)) < 1e-5


def test_another_implementation_is_kept():
    transformers.AttentionInterface.register(
        "mine", lambda _, query, *rest, **options: (query.transpose(1, 2), None)
    )
    model, ours, inputs = with_optimized(tiny.llama(attn_implementation="mine"))
    assert torch.equal(tiny.run(ours, inputs), tiny.run(model, inputs))
    assert "attn_implementation is mine" in nb.optimize(ours, dry_run=True).left[0].detail


def test_the_implementation_may_be_named_without_optimize():
    import narrowbit.integrations.transformers_attention  # noqa: F401

    model, inputs = tiny.llama()
    expected = tiny.run(model, inputs)
    model.set_attn_implementation("narrowbit")
    with nb.trace() as calls:
        assert error(tiny.run(model, inputs), expected) < 1e-5
    assert len(calls) == 2


class Doubling(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return 2 * result if func is F.scaled_dot_product_attention else result


@pytest.mark.parametrize("name", ["llama", "gemma3", "vit"])
def test_an_outer_mode_sees_attention_first(name):
    model, ours, inputs = with_optimized(getattr(tiny, name)())
    with Doubling(), torch.device("cpu"), nb.trace() as calls:
        found, expected = tiny.run(ours, inputs), tiny.run(model, inputs)
    assert error(found, expected) < 1e-5
    assert len(calls) == 2


@pytest.mark.parametrize("name", ["llama", "vit"])
def test_a_default_device_breaks_no_graph(name):
    model, ours, inputs = with_optimized(getattr(tiny, name)())
    with torch.device("cpu"), nb.trace() as calls:
        assert error(tiny.run(compiled(ours), inputs), tiny.run(model, inputs)) < 1e-5
    assert len(calls) == 2


@pytest.mark.parametrize("first", [False, True])
def test_a_hook_that_replaces_attention(first):
    from diffusers.hooks import LayerSkipConfig, apply_layer_skip

    config = LayerSkipConfig(
        [0], "transformer_blocks", skip_attention=False, skip_attention_scores=True, skip_ff=False
    )
    model, ours, inputs = with_optimized(tiny.qwen_image(), attention=None if first else "exact")
    plain = tiny.run(model, inputs)
    for each in (model, ours):
        apply_layer_skip(each, config)
    nb.optimize(ours, weight_format=None)
    expected = tiny.run(model, inputs)
    assert error(plain, expected) > 1e-3
    assert error(tiny.run(ours, inputs), expected) < 1e-5
    assert error(tiny.run(torch.compile(ours, backend="eager"), inputs), expected) < 1e-5


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(32, 32)

    def forward(self, heads):
        return F.scaled_dot_product_attention(self.project(heads), F.silu(heads), heads)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:narrowbit left")
def test_forward_derivatives():
    model, ours, (heads, tangent) = with_optimized(
        (Mixer(), torch.randn(2, 1, 2, 9, 32)), weight_format="auto"
    )
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = torch.func.jvp(model, (heads,), (tangent,))[1]
        assert error(torch.func.jvp(ours, (heads,), (tangent,))[1], expected) < 0.02
        with forward_ad.dual_level():
            assert (
                error(forward_ad.unpack_dual(ours(forward_ad.make_dual(heads, tangent)))[1], expected) < 0.02
            )


class Beside(Mixer):
    def forward(self, heads, other):
        return super().forward(heads), other(heads)


@torch.no_grad()
@pytest.mark.parametrize(
    "other",
    [
        lambda x: torch.tensor(float(torch.overrides.has_torch_function((x,))) + 1),
        lambda x: ThreadPoolExecutor(1).submit(F.scaled_dot_product_attention, x, x, x).result(),
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
        lambda x: torch.compile(lambda y: F.scaled_dot_product_attention(y, y, y), backend="aot_eager")(x),
    ],
    ids=["no mode", "another thread", "a higher-order operator", "compiled apart"],
)
@pytest.mark.filterwarnings("ignore:narrowbit left")
def test_what_else_an_attention_module_does_is_left_as_it_is(other):
    model, ours, heads = with_optimized((Beside(), torch.randn(1, 2, 9, 32)))
    with nb.trace() as calls:
        found, expected = ours(heads, other), model(heads, other)
    assert error(found[0], expected[0]) < 1e-5
    assert torch.equal(found[1], expected[1])
    assert len(calls) == 1


@torch.no_grad()
def test_the_operator_of_ring_attention_gives_its_lse():
    def ring(x):
        return torch.ops.aten._scaled_dot_product_cudnn_attention(x, x, x, None, True, scale=0.1)

    _, ours, heads = with_optimized((Beside(), torch.randn(1, 2, 9, 32)))
    out, lse, *_ = ours(heads, ring)[1]
    assert error(out, F.scaled_dot_product_attention(heads, heads, heads, scale=0.1)) < 1e-5
    assert error(lse, (heads @ heads.mT * 0.1).logsumexp(-1, keepdim=True)) < 1e-5


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:narrowbit left")
def test_compiled_attention_that_has_become_cudnns_operator_is_left():
    apart = torch.compile(
        lambda x: torch.ops.aten._scaled_dot_product_cudnn_attention(x, x, x, None, False)[0],
        backend="aot_eager",
    )
    _, ours, heads = with_optimized((Beside(), torch.randn(1, 2, 9, 32)))
    with pytest.raises(NotImplementedError, match="'CPU' backend"):  # PyTorch has it only for CUDA
        ours(heads, apart)


@pytest.mark.parametrize("mode", [Doubling, contextlib.nullcontext])
def test_an_interrupt_at_any_point_leaves_no_scope(mode):
    _, ours, heads = with_optimized((Mixer(), torch.randn(1, 2, 9, 32)))

    def interrupt_after(events):
        countdown = itertools.count(events, -1)

        def trace(frame, event, _):
            if event != "return" and next(countdown) == 0:
                raise KeyboardInterrupt
            return trace

        return trace

    previous = sys.gettrace()
    for events in itertools.count():
        with mode() as outer:
            sys.settrace(interrupt_after(events))
            try:
                ours.forward(heads)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(previous)
            gc.collect(0)
            assert torch.overrides._get_current_function_mode_stack() == [outer] * bool(outer)
            with nb.trace() as calls:
                F.scaled_dot_product_attention(heads, heads, heads)
            assert calls == []
    assert events > 100


@torch.no_grad()
@pytest.mark.parametrize("form", ["nested", "lower_right"])
def test_a_call_that_names_a_kernel_of_pytorchs_is_reported(native, form):
    class Attention(nn.Module):
        def forward(self, *tensors):
            return F.scaled_dot_product_attention(*tensors)

    if form == "nested":
        texts = torch.nested.nested_tensor([native.normal(n, 2, 64) for n in (5, 9)], layout=torch.jagged)
        tensors = [texts.transpose(1, 2)] * 3
    else:
        tensors = [native.normal(1, 2, n, 64) for n in (5, 9, 9)] + [causal_lower_right(5, 9)]
    model = Attention()
    expected = model(*tensors)
    nb.optimize(model, capture=False)
    if form == "lower_right" and native.device == "cpu":  # there it becomes a mask
        with nb.trace() as calls:
            assert error(model(*tensors), expected) < native.tolerance
        assert len(calls) == 1
        return
    with pytest.warns(UserWarning, match="names a kernel"):
        assert all(map(torch.equal, model(*tensors).unbind(), expected.unbind()))
    nb.optimize(model, capture=False, strict=True)
    with pytest.raises(nb.UnsupportedError, match="names a kernel"):
        model(*tensors)
