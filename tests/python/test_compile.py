"""The back end, and the rewrites of attention and of epilogues."""

import copy
import importlib.metadata
import math

import pytest
import tiny
import torch
import torch.nn.functional as F
from lowering import TOKENS, Lowered, qkv
from measures import error
from torch import nn

import narrowbit as nb
from narrowbit.compile import backend, lower
from narrowbit.graph.passes.nodes import operands, value


def by_einsum(q, k, v):
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return torch.einsum("bhij,bjhd->bihd", (torch.einsum("bihd,bjhd->bhij", q, k) * 0.3).softmax(-1), v)


def by_baddbmm(q, k, v):
    q, k, v = (each.flatten(0, 1) for each in (q, k, v))
    return torch.bmm(torch.baddbmm(torch.empty(8, TOKENS, TOKENS), q, k.mT, beta=0, alpha=0.3).softmax(-1), v)


def with_zero_bias(q, k, v):
    scores = q @ k.transpose(-2, -1) * 0.3
    scores += torch.zeros(TOKENS, TOKENS).expand(2, 4, -1, -1)
    return F.dropout(F.softmax(scores, -1, dtype=torch.float32).to(q.dtype), 0.1, training=False) @ v


UNMASKED = {
    "matmul": lambda q, k, v: torch.softmax(torch.matmul(q, k.transpose(2, 3)) * 0.3, dim=-1) @ v,
    "scaled query": lambda q, k, v: ((q * 0.6) @ k.mT / 2).softmax(3) @ v,
    "einsum": by_einsum,
    "baddbmm": by_baddbmm,
    "zero bias": with_zero_bias,
    "all true": lambda q, k, v: F.scaled_dot_product_attention(
        q, k, v, q.new_ones(TOKENS, TOKENS).bool(), scale=0.3
    ),
    "viewed": lambda q, k, v: (
        (q.transpose(1, 2).contiguous().transpose(1, 2) @ k.mT * 0.3).softmax(-1) @ v
    ).view(8, -1),
}


@pytest.mark.parametrize("name", UNMASKED)
def test_attention_becomes_one_call_with_its_scale_and_no_mask(check, name):
    lowered = check(UNMASKED[name], *qkv())
    call = lowered.only("attention")
    assert call["scale"] == pytest.approx(0.3)
    assert call["attn_mask"] is None
    assert not lowered.holds(TOKENS, TOKENS)


def test_masks_and_softcap_are_kept(check):
    def attend(q, k, v, bias, hidden):
        return (bias + torch.tanh(q @ k.mT / 8 / 2) * 2).masked_fill(hidden, -math.inf).softmax(-1) @ v

    call = check(attend, *qkv(), torch.randn(4, 1, TOKENS), torch.arange(TOKENS) > 9).only("attention")
    assert (call["scale"], call["softcap"]) == (1 / 8, 2)
    assert value(call["attn_mask"]).shape == (1, 4, 1, TOKENS)


def test_a_row_that_the_least_float_hides_whole_keeps_its_mean(check):
    mask = torch.zeros(2, 1, TOKENS, TOKENS)
    mask[0, :, :3] = mask[1] = torch.finfo(torch.float32).min
    assert check(lambda q, k, v, mask: (q @ k.mT / 8 + mask).softmax(-1) @ v, *qkv(), mask).only("attention")


def test_an_expanded_mask_is_left_to_the_kernel(check):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask.expand(2, 4, TOKENS, TOKENS).contiguous())

    assert not check(attend, *qkv(), torch.randn(2, 1, 1, TOKENS)).holds(TOKENS, TOKENS)


@pytest.mark.parametrize(
    ("repeat", "heads"),
    [
        (lambda x: x[:, :, None].expand(2, 2, 2, TOKENS, 64).reshape(2, 4, TOKENS, 64), 2),
        (lambda x: x.repeat_interleave(2, dim=1), 2),
        (lambda x: x[:, :1].expand(-1, 4, -1, -1), 1),
        (lambda x: x.transpose(1, 2).unsqueeze(3).repeat(1, 1, 1, 2, 1).flatten(2, 3).transpose(1, 2), 2),
        (lambda x: x.transpose(1, 2).repeat_interleave(2, 2).transpose(1, 2), 2),
        (lambda x: x.transpose(1, 2).unsqueeze(2).repeat(1, 1, 2, 1, 1).flatten(2, 3).transpose(1, 2), 4),
        (lambda x: x.unsqueeze(2).repeat(1, 2, 1, 1, 1).flatten(1, 2), 4),
        (lambda x: x.repeat(1, 2, 1, 1), 4),
        (lambda x: x[:, None].expand(2, 2, 2, TOKENS, 64).reshape(2, 4, TOKENS, 64), 4),
    ],
)
def test_interleaved_heads_are_shared_and_tiled_ones_stay(check, repeat, heads):
    lowered = check(lambda q, k, v: F.scaled_dot_product_attention(q, repeat(k), repeat(v)), *qkv(2))
    assert value(lowered.only("attention")["key"]).shape[1] == heads


def heads(x):
    return x.view(2, TOKENS, 4, 64).transpose(1, 2)


def test_copies_and_a_factor_of_the_queries_are_left_to_the_kernel(check):
    def attend(q, k, v):
        mixed = F.scaled_dot_product_attention(*(heads(each).contiguous() for each in (q * 0.5, k, v)))
        return mixed.transpose(1, 2).contiguous()

    lowered = check(attend, *torch.randn(3, 2, TOKENS, 256))
    assert lowered.only("attention")["scale"] == 1 / 16
    assert (len(lowered.nodes("contiguous")), lowered.nodes("mul")) == (1, [])


def test_channels_that_are_repeated_once_are_not_copied(check):
    lowered = check(lambda q, k, v: F.scaled_dot_product_attention(q, k.repeat_interleave(1, 3), v), *qkv())
    assert not lowered.nodes("repeat_interleave")


def overwritten_after(step):
    def attend(x):
        query = step(x)
        x.neg_()
        return F.scaled_dot_product_attention(query, heads(x), heads(x))

    return attend


NEEDED_BEFORE_ATTENTION = {
    "a copy of what changes": overwritten_after(lambda x: heads(x).contiguous()),
    "a multiple of what changes": overwritten_after(lambda x: heads(x * 0.5)),
    "a factor of the values too": lambda x: F.scaled_dot_product_attention(y := heads(x * 0.5), heads(x), y),
    "a factor that is reused": lambda x: (
        F.scaled_dot_product_attention(y := heads(x * 0.5), *[heads(x)] * 2) + y
    ),
    "an order that is viewed": lambda x: F.scaled_dot_product_attention(*[heads(x).contiguous()] * 3).view(
        8, -1
    ),
}


@pytest.mark.parametrize("name", NEEDED_BEFORE_ATTENTION)
def test_a_copy_or_a_factor_that_matters_keeps_its_effect(check, name):
    assert (
        check(NEEDED_BEFORE_ATTENTION[name], torch.randn(2, TOKENS, 256)).only("attention")["scale"] is None
    )


def used_twice(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v + weights.amax()


def query_overwritten(q, k, v):
    scores = q @ k.mT
    q.mul_(2)
    return scores.softmax(-1) @ v


LEFT_ALONE = {
    "another user": used_twice,
    "may write": query_overwritten,
    "dropout is live": lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.5) @ v,
    "last axis": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "mask is scaled": lambda q, k, v: ((q @ k.mT + v[..., :TOKENS]) * 0.1).softmax(-1) @ v,
    "other than -inf": lambda q, k, v: (q @ k.mT).masked_fill(v[..., :1] > 0, -1e4).softmax(-1) @ v,
    "do not weigh": lambda q, k, v: v.mT @ (q @ k.mT).softmax(-1),
    "pair axes": lambda q, k, v: torch.einsum("bhij,bhid->bhjd", (q @ k.mT).softmax(-1), v),
    "broadcast": lambda q, k, v: (q @ k[:1].mT).softmax(-1) @ v[:1],
    "not from a product": lambda q, k, v: (
        (q.flatten(0, 1) @ k.flatten(0, 1).mT).view(2, 4, TOKENS, -1).softmax(-1) @ v
    ),
    "float64": lambda q, k, v: F.scaled_dot_product_attention(q.double(), k.double(), v.double()),
}


@pytest.mark.parametrize("reason", LEFT_ALONE)
def test_attention_that_cannot_be_proved_equal_is_left_with_a_reason(check, reason):
    lowered = check(LEFT_ALONE[reason], *qkv())
    assert not lowered.nodes("narrowbit::attention")
    assert reason in lowered.reasons


def test_attention_that_needs_gradients_keeps_them():
    q, k, v = qkv()
    lowered = Lowered("dynamo", UNMASKED["matmul"], q.requires_grad_(), k, v)
    lowered.result.sum().backward()
    assert q.grad.any()
    assert "gradients" in lowered.reasons


@pytest.mark.parametrize(("sdpa", "written_out"), [(False, False), (False, True), (True, False)])
def test_a_caller_chooses_which_attention_is_rewritten_and_its_back_end(sdpa, written_out):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, scale=0.5) + UNMASKED["matmul"](q, k, v)

    lowered = Lowered(
        "dynamo", attend, *qkv(), choices={"sdpa": sdpa, "written_out": written_out, "backend": "cpu"}
    )
    calls = [operands(node) for node in lowered.nodes("narrowbit::attention")]
    assert [(call["scale"], call["backend"]) for call in calls] == [(0.5, "cpu")] * sdpa + [
        (0.3, "cpu")
    ] * written_out


@pytest.mark.parametrize(
    ("spread", "heads"),
    [(lambda mask: mask.repeat_interleave(4, 0), 1), (lambda mask: mask.repeat(4, 1, 1), 4)],
)
def test_a_mask_that_is_repeated_for_each_head_is_left_to_the_kernel(check, spread, heads):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, spread(mask).view(2, 4, -1, TOKENS))

    assert (
        value(check(attend, *qkv(), torch.randn(2, 1, TOKENS)).only("attention")["attn_mask"]).shape[1]
        == heads
    )


def test_one_graph_serves_every_length():
    def attend(q, k, v):
        return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v

    lowered = Lowered("dynamo", attend, *qkv(), dynamic=True)
    longer = [torch.randn(3, 5, 77, 64) for _ in range(3)]
    with torch.compiler.set_stance("fail_on_recompile"), nb.trace() as calls:
        assert error(lowered.run(*longer), attend(*longer)) < 1e-5
    assert [call.op for call in calls] == ["attention"]


@pytest.fixture
def linear():
    weight = nb.quantize(torch.randn(64, 64) / 8, "int8_row")
    return lambda x, **options: nb.linear(x, weight, **options)


@pytest.mark.parametrize(
    ("epilogue", "activate"),
    [("gelu", F.gelu), ("gelu_tanh", nn.GELU("tanh")), ("silu", nn.SiLU(inplace=True)), ("relu", torch.relu)],
)
def test_activation_and_residual_join_the_epilogue(check, linear, epilogue, activate):
    call = check(lambda x: x + F.dropout(activate(linear(x)), 0.0), torch.randn(2, 5, 64)).only("linear")
    assert call["epilogue"] == epilogue
    assert call["residual"] is call["input"]


def reused(linear, x):
    y = linear(x)
    return y.relu() + y


def input_overwritten(linear, x):
    y = linear(x)
    x.neg_()
    return y + x


NO_EPILOGUE = {
    "reused": reused,
    "input overwritten": input_overwritten,
    "residual overwritten": lambda linear, x: x.add_(linear(x)) * x,
    "alpha": lambda linear, x: torch.add(linear(x), x, alpha=2),
    "broadcast": lambda linear, x: linear(x[:1]) + x,
    "wider": lambda linear, x: linear(x) + x.double(),
    "gate": lambda linear, x: F.silu(linear(x)) * x,
}


@pytest.mark.parametrize("name", NO_EPILOGUE)
def test_what_an_epilogue_would_change_stays_outside(check, linear, name):
    call = check(lambda x: NO_EPILOGUE[name](linear, x), torch.randn(5, 64)).only("linear")
    assert (call["epilogue"], call["residual"]) == (None, None)


def test_an_activation_after_the_residual_stays_outside(check, linear):
    assert check(lambda x: (linear(x) + x).relu(), torch.randn(5, 64)).only("linear")["epilogue"] is None


PRODUCTS = {
    "linear": lambda layer, x: F.linear(x, layer.weight, layer.bias),
    "addmm": lambda layer, x: torch.addmm(layer.bias, x, layer.weight.t()),
    "matmul": lambda layer, x: x @ layer.weight.T + layer.bias,
    "mm": lambda layer, x: layer.bias + x.mm(layer.weight.transpose(0, 1)),
}


def with_a_layer(check, product):
    layer = nn.Linear(64, 64).requires_grad_(False)
    nb.optimize(layer, input_format=None)
    return check(lambda x: F.gelu(product(layer, x)) + x, torch.randn(5, 64))


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_with_a_layers_weight_is_one_call(check, name):
    lowered = with_a_layer(check, PRODUCTS[name])
    call = lowered.only("linear")
    assert call["bias"] is not None
    assert (call["epilogue"], call["residual"]) == ("gelu", call["input"])
    assert not lowered.nodes("narrowbit::dequantize")


def test_linear_on_a_layers_weight_runs_as_the_layer_does():
    layer, x = nn.Linear(64, 64).requires_grad_(False), torch.randn(5, 64)
    nb.optimize(layer, weight_format="int8_row", input_format="int8_row", backend="cpu")
    lowered = Lowered("dynamo", lambda x: F.linear(x, layer.weight, layer.bias), x)
    assert lowered.only("linear")["backend"] == "cpu"
    assert torch.equal(lowered.result, layer(x))


NO_PRODUCT = {
    "over the rows": lambda layer, x: x @ layer.weight,
    "scaled": lambda layer, x: torch.addmm(layer.bias, x, layer.weight.T, alpha=2),
    "a bias per element": lambda layer, x: torch.addmm(x, x, layer.weight.T),
    "changed": lambda layer, x: F.linear(x, layer.dense_weight().neg_()),
    "reshaped": lambda layer, x: x.view(10, 32).matmul(layer.weight.reshape(128, 32).T).view(20, 64)[:5],
    "wider": lambda layer, x: F.linear(x.double(), layer.weight.double()),
}


@pytest.mark.parametrize("name", NO_PRODUCT)
def test_other_products_keep_the_dequantized_weight(check, name):
    assert not with_a_layer(check, NO_PRODUCT[name]).nodes("narrowbit::linear")


def test_a_zero_bias_on_a_videos_tokens_is_never_made():
    def attend(heads):
        return (heads @ heads.mT / 4 + heads.new_zeros(1, 1, 32760, 32760)).softmax(-1) @ heads

    lowered = Lowered("dynamo", attend, torch.ones(1, 1, 32760, 8))
    assert not lowered.holds(32760, 32760)
    assert ["mask" in call.problem for call in lowered.calls] == [False]
    assert error(lowered.result, torch.ones(1, 1, 32760, 8)) < 1e-4


def eager_llama():
    return tiny.llama(attn_implementation="eager")


def uncached_llama():
    return tiny.llama(use_cache=False)


# How many calls take in a rotation, and how many quantizations take in a norm.
MODELS = {
    tiny.flux: (2, 5),
    tiny.sd3: (0, 7),
    tiny.wan: (2, 3),
    tiny.vit: (0, 4),
    tiny.llama: (2, 4),
    tiny.qwen3: (2, 4),
    eager_llama: (2, 4),
    uncached_llama: (2, 4),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("make", MODELS)
def test_models_make_one_call_per_attention_with_no_mask_or_scores(make, dynamic):
    if dynamic and make not in (tiny.flux, uncached_llama):
        pytest.skip("tracing takes long")
    (model, inputs), attention = make(), "exact" if make in (tiny.wan, tiny.qwen3) else None
    in_floats = copy.deepcopy(model)
    nb.optimize(in_floats, attention=attention, input_format=None)
    nb.optimize(model, attention=attention)

    def lower_model(model):
        with torch.no_grad():
            return Lowered("dynamo", lambda **inputs: tiny.run(model, inputs), dynamic=dynamic, **inputs)

    expected = tiny.run(in_floats, inputs)
    if not dynamic:
        assert error(lower_model(in_floats).result, expected) < 1e-4
    # Which of the inputs' codes a rounding moves depends on the CPU, but not how good the codes are.
    lowered = lower_model(model)
    assert error(lowered.result, expected) < 1.5 * error(tiny.run(model, inputs), expected)
    assert sum(call.op == "attention" for call in lowered.calls) == 2
    assert not lowered.nodes("softmax")
    rotated = lowered.nodes("narrowbit::rotated_attention")
    for call in map(operands, [*lowered.nodes("narrowbit::attention"), *rotated]):
        query, key = value(call["query"]).shape, value(call["key"]).shape
        decodes = "input_ids" in inputs
        assert (call["attn_mask"], call["is_causal"]) == (None, decodes)
        assert key[1] == (1 if decodes else query[1])
        assert not lowered.holds(query[2], key[2])
    assert (len(rotated), len(lowered.nodes("narrowbit::transform"))) == MODELS[make]


@pytest.mark.parametrize("make", [tiny.flux, uncached_llama])
def test_an_exported_model_gets_the_same_rewrites(make):
    model, inputs = make()
    nb.optimize(model)
    with torch.no_grad():
        module = lower(torch.export.export(model, (), inputs | {"return_dict": False}))
    with nb.trace() as calls:
        assert error(tiny.run(module, inputs | {"return_dict": False}), tiny.run(model, inputs)) < 5e-3
    lowered = [call.problem for call in calls if "norm=" in call.problem or "rope=" in call.problem]
    assert len(lowered) == sum(MODELS[make])
    assert not any("mask" in problem for problem in lowered)


@pytest.mark.parametrize(("make", "mode"), [(uncached_llama, None), (tiny.flux, "reduce-overhead")])
def test_a_model_compiles_for_every_size(cuda, make, mode):
    model, inputs = tiny.place(make(), cuda.device, cuda.dtype)
    nb.optimize(model)
    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True, mode=mode)
    name = next(iter(inputs))
    for repeat in (1, 1, 1, 2, 2, 2):
        given = inputs | {name: inputs[name].roll(repeat, 1).repeat_interleave(repeat, 1).clone()}
        if "img_ids" in inputs:
            given["img_ids"] = inputs["img_ids"].repeat(repeat, 1)
        with torch.compiler.set_stance("default" if repeat == 1 else "fail_on_recompile"):
            assert error(tiny.run(compiled, given), tiny.run(model, given)) < 0.08


def test_a_recipe_that_optimize_chose_is_kept():
    model, inputs = tiny.vit()
    nb.optimize(model, attention="fp8", input_format=None)
    with torch.no_grad():
        lowered = Lowered("dynamo", model, **inputs)
    assert [operands(node)["recipe"] for node in lowered.nodes("narrowbit::attention")] == ["fp8"] * 2
    assert [operands(node)["epilogue"] for node in lowered.nodes("narrowbit::linear")].count("gelu") == 2


def test_inductor_takes_the_rest_with_the_mode(native):
    weight = native.weight(torch.randn(64, 64) / 8, "int8_row")

    def block(q, k, v):
        return (nb.linear(UNMASKED["matmul"](q, k, v).relu(), weight) + v).sin()

    torch.compiler.reset()
    inputs = [native.put(each / 2) for each in qkv()]
    compiled = torch.compile(block, backend=backend, fullgraph=True, mode="reduce-overhead")
    with nb.trace() as calls:
        compiled(*inputs)
    assert [call.op for call in calls] == ["attention", "linear"]
    for _ in range(2):  # on a GPU, the graph's capture and its replay
        inputs[2].normal_()
        assert error(compiled(*inputs), block(*inputs)) < 5 * native.tolerance


def test_inductor_does_not_take_what_was_left_alone_for_attention(native):
    def others(q, k, v):
        over_queries = (q @ k.transpose(-1, -2) / 8).softmax(-2) @ v
        return over_queries, (q @ k.transpose(-2, -3).mT / 8).softmax(-3) @ v

    torch.compiler.reset()
    inputs = [native.normal(1, 16, 16, 64) for _ in range(3)]
    results = torch.compile(others, backend=backend, fullgraph=True)(*inputs)
    assert all(error(*pair) < 4 * native.tolerance for pair in zip(results, others(*inputs), strict=True))
    assert torch._inductor.config.pattern_matcher


def test_an_installed_package_registers_the_back_end():
    if not list(importlib.metadata.distributions(name="narrowbit")):
        pytest.skip("narrowbit is on the path, but not installed")
    assert torch._dynamo.lookup_backend("narrowbit") is backend
