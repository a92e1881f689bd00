"""Seeded random calls, over shapes, strides, formats and every combination of options."""

import math

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from measures import ACTIVATIONS, FORMATS, PAIRS, bits, error, exact_linear

import narrowbit as nb

seeded = settings(
    max_examples=60, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)


def in_any_layout(draw, tensor):
    """The same values with their axes in any order in memory, among NaN, from any element on."""
    order = draw(st.permutations(range(tensor.ndim)), "order")
    gaps = draw(st.lists(st.sampled_from([0, 0, 1, 8]), min_size=tensor.ndim, max_size=tensor.ndim), "gaps")
    room = torch.empty_permuted(
        [size + gap for size, gap in zip(tensor.shape, gaps, strict=True)],
        order, dtype=tensor.dtype, device=tensor.device,
    ).fill_(math.nan if tensor.is_floating_point() else 1)  # fmt: skip
    return room[tuple(slice(gap, None) for gap in gaps)].copy_(tensor)


def maybe(draw, name, make):
    return make() if draw(st.booleans(), name) else None


@seeded
@given(st.data(), st.lists(st.integers(0, 4), max_size=3), st.integers(1, 70), st.integers(1, 200))
def test_linear(native, data, leading, n, k):
    torch.manual_seed(0)
    draw = data.draw
    input_format, format = draw(
        st.sampled_from([p for p in PAIRS if p[0] != "int8_group" or native.device == "cpu"])
    )
    epilogue = draw(st.sampled_from([None, *ACTIVATIONS]))
    input, weight = in_any_layout(draw, native.normal(*leading, k)), nb.quantize(native.normal(n, k), format)
    bias = maybe(draw, "bias", lambda: in_any_layout(draw, native.normal(n)))
    residual = maybe(draw, "residual", lambda: in_any_layout(draw, native.normal(*leading, n)))
    out = maybe(draw, "out", lambda: in_any_layout(draw, native.normal(*leading, n)))

    expected = exact_linear(nb.quantize(input, input_format) if input_format else input, weight, bias)
    expected = ACTIVATIONS[epilogue](expected) if epilogue else expected
    expected = expected if residual is None else expected + residual.cpu()
    weight = maybe(draw, "packed", lambda: nb.pack(weight)) or weight
    result = native.linear(
        input, weight, bias, input_format=input_format, epilogue=epilogue, residual=residual, out=out
    )
    assert out is None or result is out
    margin = 4 * native.tolerance
    torch.testing.assert_close(result.cpu().double(), expected, rtol=margin, atol=margin * math.sqrt(k))


@seeded
@given(st.data(), st.lists(st.integers(0, 140), min_size=1, max_size=2), st.sampled_from(FORMATS))
def test_quantizing_ignores_the_layout_and_the_back_end(native, data, shape, format):
    torch.manual_seed(0)
    values = native.normal(*shape) * 2.0 ** data.draw(st.integers(-100, 100))
    actual = nb.quantize(in_any_layout(data.draw, values), format)
    expected = nb.quantize(values.cpu(), format)
    assert torch.equal(bits(actual.data), bits(expected.data))
    assert torch.equal(actual.scales.cpu(), expected.scales)


def exact_attention(
    query, key, value, *, attn_mask, is_causal, scale, causal_align, kv_lengths, window, sinks, softcap
):
    """The output and the LSE, written out in float64."""
    query, key, value = (part.cpu().double() for part in (query, key, value))
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    scores = query @ key.mT * scale
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    (queries, keys), column = scores.shape[2:], torch.arange(key.shape[2])
    lengths = keys if kv_lengths is None else kv_lengths.cpu()[:, None, None, None]
    ahead = (
        column - torch.arange(queries)[:, None] - (lengths - queries if causal_align == "bottom_right" else 0)
    )
    left, right = (math.inf if side is None else side for side in window)
    hidden = (column >= lengths) | (ahead < -left) | (ahead > (0 if is_causal else right))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        hidden = hidden | ~attn_mask.cpu()
    elif attn_mask is not None:
        scores = scores + attn_mask.cpu()
    scores = scores.masked_fill(hidden, -math.inf)
    lse = scores.logsumexp(-1)
    lse = lse if sinks is None else torch.logaddexp(lse, sinks.cpu().double()[:, None])
    return (scores - lse[..., None].nan_to_num(neginf=0)).exp() @ value, lse


@seeded
@given(
    st.data(),
    st.integers(1, 2),
    st.integers(1, 2),
    st.integers(1, 3),
    st.integers(1, 150),
    st.integers(1, 300),
)
def test_exact_attention(native, data, batch, kv_heads, group, queries, keys):
    torch.manual_seed(0)
    draw, heads, dims = data.draw, kv_heads * group, st.sampled_from([8, 40, 64, 128])
    dim, value_dim = draw(dims), draw(dims)
    shapes = (heads, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, value_dim)
    tensors = [in_any_layout(draw, native.normal(batch, *shape)) for shape in shapes]

    def mask():
        values = native.normal(*(draw(st.sampled_from([size, 1])) for size in (batch, heads, queries, keys)))
        return in_any_layout(draw, values > -1 if draw(st.booleans(), "boolean") else values)

    side = st.none() | st.integers(0, 100)
    options = {
        "attn_mask": maybe(draw, "mask", mask),
        "is_causal": draw(st.booleans(), "causal"),
        "scale": draw(st.sampled_from([dim**-0.5, 0.05, -0.1, 0.0]), "scale"),
        "causal_align": draw(st.sampled_from(["top_left", "bottom_right"])),
        "kv_lengths": maybe(
            draw, "lengths", lambda: native.put(torch.randint(keys + 1, (batch,), dtype=torch.int32))
        ),
        "window": (draw(side, "left"), draw(side, "right")),
        "sinks": maybe(draw, "sinks", lambda: native.normal(heads).float()),
        "softcap": draw(st.sampled_from([None, 1.5]), "softcap"),
    }
    out, lse = native.attention(*tensors, enable_gqa=True, return_lse=True, **options)
    expected, expected_lse = exact_attention(*tensors, **options)
    assert error(out, expected) < native.tolerance
    torch.testing.assert_close(lse.cpu().double(), expected_lse, rtol=0, atol=4 * native.tolerance)
