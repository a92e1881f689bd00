"""`narrowbit.experts`, against the same sums in float64."""

import pytest
import torch
import torch.nn.functional as F
from measures import ACTIVATIONS, FORMATS, bits, error

import narrowbit as nb

EXPERTS, OUTER, INNER = 6, 256, 128


def stacks(target, format="int8_row+h128", rows=2 * INNER, outer=OUTER, inner=INNER):
    shapes = (EXPERTS, rows, outer), (EXPERTS, outer, inner)
    return [target.weight(torch.randn(shape) / shape[-1] ** 0.5, format) for shape in shapes]


def routed(target, tokens, top=2, outer=OUTER):
    weights, indices = torch.rand(tokens, EXPERTS).topk(top)
    return target.normal(tokens, outer), indices.to(target.device), weights.to(target.device)


def swiglu(products):
    gate, up = products.chunk(2, -1)
    return F.silu(gate) * up


def exact(input, gate_up, down, indices, weights, activate=swiglu, biases=(None, None)):
    input, indices, weights = input.cpu().double(), indices.cpu(), weights.cpu().double()
    first, second = (stack.dequantize(torch.float64).cpu() for stack in (gate_up, down))
    out = torch.zeros_like(input)
    for expert in range(len(first)):
        tokens, slots = torch.where(indices == expert)
        added = [None if bias is None else bias[expert].cpu().double() for bias in biases]
        result = F.linear(
            activate(F.linear(input[tokens], first[expert], added[0])), second[expert], added[1]
        )
        out.index_add_(0, tokens, result * weights[tokens, slots, None])
    return out


def run(target, input, weights_of_experts, indices, weights, **options):
    return nb.experts(input, *weights_of_experts, indices, weights, backend=target.backend, **options)


def bound(target):
    return 2 * target.tolerance


@pytest.mark.parametrize("format", [*FORMATS, "int8_row+h128", "uint4_group:64+bf16+h128", "nvfp4"])
def test_every_format(native, format):
    both = stacks(native, format)
    for tokens in (1, 70):
        input, *routing = routed(native, tokens)
        assert error(run(native, input, both, *routing), exact(input, *both, *routing)) < bound(native)


@pytest.mark.parametrize(
    ("format", "input_format", "limit"),
    [("int8_row+h128", "int8_row", 0.02), ("fp8_row", "fp8_row", 0.06), ("fp8_block", "fp8_group", 0.06)],
)
def test_quantized_inputs(target, format, input_format, limit):
    both = stacks(target, format)
    for tokens in (3, 40 if target.backend == "vulkan" else 900):
        input, *routing = routed(target, tokens)
        out = run(target, input, both, *routing, input_format=input_format)
        assert 2e-3 < error(out, exact(input, *both, *routing)) < limit


def clamped(products, limit=7):
    gate, up = products.chunk(2, -1)
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-limit, limit) + 1)


@pytest.mark.parametrize(
    ("options", "activate"),
    [
        ({"activation": "gelu_tanh"}, lambda x: ACTIVATIONS["gelu_tanh"](x[:, :INNER]) * x[:, INNER:]),
        ({"activation": "clamped"}, clamped),
        ({"activation": "clamped", "limit": 2}, lambda x: clamped(x, 2)),
        ({"limit": 3}, lambda x: F.silu(x[:, :INNER].clamp(max=3)) * x[:, INNER:].clamp(-3, 3)),
        ({"activation": "ungated_gelu"}, F.gelu),
        ({"activation": "ungated_relu2"}, lambda x: F.relu(x) ** 2),
    ],
)
def test_activations_and_biases(target, options, activate):
    rows = INNER if "ungated" in options.get("activation", "") else 2 * INNER
    both, biases = stacks(target, rows=rows), (target.normal(EXPERTS, rows), target.normal(EXPERTS, OUTER))
    input, *routing = routed(target, 9)
    out = run(target, 4 * input, both, *routing, gate_up_bias=biases[0], down_bias=biases[1], **options)
    assert error(out, exact(4 * input, *both, *routing, activate, biases)) < bound(target)


@pytest.mark.parametrize("format", ["int8_row", "fp8_block"])
def test_experts_that_start_within_a_block_of_rows(target, format):
    both = stacks(target, format, rows=2 * 43, outer=75, inner=43)
    input, *routing = routed(target, 20, outer=75)
    assert error(run(target, input, both, *routing), exact(input, *both, *routing)) < bound(target)


def test_any_routing_gives_the_right_sum(target):
    both = stacks(target)
    input, indices, weights = routed(target, 40 if target.backend == "vulkan" else 300)
    strays = indices.clone()
    strays[::2, 0], strays[::3, 1], strays[1, 0] = -1, EXPERTS, 2**32 + 1
    for routing in (
        (torch.full_like(indices, 4), weights),
        (strays, torch.where(strays == indices, weights, torch.nan)),
        (indices.int().T.contiguous().T, target.put(weights)),
    ):
        out = run(target, input, both, *routing)
        assert error(out, exact(input, *both, *routing)) < bound(target)
        assert torch.equal(bits(out), bits(run(target, input, both, *routing)))
    assert not run(target, input, both, torch.full_like(indices, -1), weights).any()
    assert not run(target, input, both, indices[:, :0], weights[:, :0]).any()
    assert run(target, input[:0], both, indices[:0], weights[:0]).shape == (0, OUTER)
    batched = run(target, input.view(2, -1, OUTER), both, indices.view(2, -1, 2), weights.view(2, -1, 2))
    assert torch.equal(batched.flatten(0, 1), run(target, input, both, indices, weights))


@pytest.mark.parametrize("input_format", [None, "int8_row"])
def test_a_nan_reaches_no_other_token(target, input_format):
    both = stacks(target)
    input, *routing = routed(target, 30)
    clean = run(target, input, both, *routing, input_format=input_format)
    input[7, 5] = torch.nan
    out = run(target, input, both, *routing, input_format=input_format)
    assert out[7].isnan().all()
    out[7] = clean[7]
    assert torch.equal(out, clean)


@pytest.mark.parametrize(("tokens", "input_format"), [(2, None), (600, "int8_row")])
def test_weights_past_two_billion_elements(cuda, tokens, input_format):
    small, count = stacks(cuda, rows=4096, outer=4096, inner=2048), 270
    large = [
        nb.QuantizedTensor(
            stack.data.repeat(count // EXPERTS, 1, 1), stack.scales.repeat(count // EXPERTS, 1),
            stack.spelling, (count, *stack.shape[1:]),
        )
        for stack in small
    ]  # fmt: skip
    input, indices, weights = routed(cuda, tokens, outer=4096)
    expected = run(cuda, input, small, indices, weights, input_format=input_format)
    out = run(cuda, input, large, indices + count - EXPERTS, weights, input_format=input_format)
    assert error(out, expected) < bound(cuda)


def test_a_cuda_graph_follows_the_routing(cuda):
    both = stacks(cuda)
    tensors = routed(cuda, 50)
    run(cuda, tensors[0], both, *tensors[1:])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run(cuda, tensors[0], both, *tensors[1:])
    for tensor, fresh in zip(tensors, routed(cuda, 50), strict=True):
        tensor.copy_(fresh)
    graph.replay()
    assert torch.equal(out, run(cuda, tensors[0], both, *tensors[1:]))


def test_compiles_whole_for_any_number_of_tokens(native):
    both = stacks(native)
    compiled = torch.compile(nb.experts, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (5, 33):
        input, *routing = routed(native, tokens)
        with nb.trace() as calls:
            out = compiled(input, *both, *routing)
        assert torch.equal(out, nb.experts(input, *both, *routing))
        assert "experts" in nb.explain(*calls).kernel


@pytest.mark.parametrize(
    ("change", "kind", "word"),
    [
        ({"gate_up": torch.ones(2, 64, 32)}, TypeError, "gate_up"),
        ({"gate_up": nb.quantize(torch.ones(128, 32), "int8_row")}, ValueError, "gate_up"),
        ({"gate_up": nb.quantize(torch.ones(2, 32, 32), "int8_row")}, ValueError, "gate_up"),
        ({"down": nb.quantize(torch.ones(3, 32, 32), "int8_row")}, ValueError, "down"),
        ({"input": torch.ones(3, 64)}, ValueError, "input"),
        ({"indices": torch.ones(3, 2)}, TypeError, "indices"),
        ({"indices": torch.ones(4, 2, dtype=torch.long)}, ValueError, "indices"),
        ({"weights": torch.ones(3, 1)}, ValueError, "weights"),
        ({"down_bias": torch.ones(32)}, ValueError, "down_bias"),
        ({"activation": "tanh"}, ValueError, "activation"),
        ({"limit": 0}, ValueError, "limit"),
        ({"input_format": "fp8_tensor"}, ValueError, "input_format"),
    ],
)
def test_bad_arguments_are_named(change, kind, word):
    arguments = {
        "input": torch.ones(3, 32),
        "gate_up": nb.quantize(torch.ones(2, 64, 32), "int8_row"),
        "down": nb.quantize(torch.ones(2, 32, 32), "int8_row"),
        "indices": torch.ones(3, 2, dtype=torch.long),
        "weights": torch.ones(3, 2),
    }
    with pytest.raises(kind, match=word):
        nb.experts(**arguments | change)
