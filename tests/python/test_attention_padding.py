"""Masks that only pad, which CUDA recognises on the device, and masks that nearly do."""

import math

import pytest
import torch
from measures import error, exact_lse, exact_sdpa

KEYS = 4352
# Each batch entry's hidden spans.
PADDINGS = {
    "none": [[], []],
    "text first": [[(77, 256)], [(200, 256)]],
    "text last": [[(4100, KEYS)], []],
    "at both ends": [[(0, 130), (4000, KEYS)], [(0, 256)]],
    "two texts": [[(3, 64), (4200, 4300)], [(128, 256), (384, 512)]],
    "every third": [[(key, key + 1) for key in range(0, KEYS, 3)], [(1, KEYS)]],
}


def kept_keys(target, name):
    kept = torch.ones(2, KEYS, dtype=torch.bool)
    for entry, spans in zip(kept, PADDINGS[name], strict=True):
        for begin, end in spans:
            entry[begin:end] = False
    return kept.to(target.device)


def operands(target, dim):
    queries = KEYS if target.device == "cuda" else 8
    return target.normal(2, 4, queries, dim), target.normal(2, 2, KEYS, dim), target.normal(2, 2, KEYS, dim)


def additive(target, seen, hidden):
    return torch.zeros_like(seen, dtype=target.dtype).masked_fill(~seen, hidden)


def reference(query, key, value, mask):
    """Of every 17th row."""
    rows = mask.expand(2, 1, query.shape[2], KEYS)[:, :, ::17]
    return exact_sdpa(query[:, :, ::17], key, value, rows, enable_gqa=True)


def budget(target, recipe):
    return 0.042 if recipe == "auto" and target.device == "cuda" else target.tolerance


@pytest.mark.parametrize("name", PADDINGS)
@pytest.mark.parametrize(("recipe", "dim"), [("exact", 64), ("exact", 256), ("auto", 64), ("auto", 128)])
def test_padding_anywhere_in_any_spelling(native, name, recipe, dim):
    tensors, seen = operands(native, dim), kept_keys(native, name)[:, None, None]
    expected = reference(*tensors, seen)
    for mask in (
        seen,
        additive(native, seen, -math.inf),
        additive(native, seen, torch.finfo(native.dtype).min),
    ):
        for spread in (mask, mask.expand(-1, -1, tensors[0].shape[2], -1).contiguous()):
            out = native.attention(*tensors, spread, enable_gqa=True, recipe=recipe)
            assert error(out[:, :, ::17], expected) < budget(native, recipe)


@pytest.mark.parametrize("name", PADDINGS)
@pytest.mark.parametrize("recipe", ["exact", "auto"])
def test_nan_in_padding_reaches_no_output_on_hopper(cuda, name, recipe):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("other cards may run another kernel")
    (query, key, value), kept = operands(cuda, 128), kept_keys(cuda, name)
    expected = reference(query, key, value, kept[:, None, None])
    key, value = (each.masked_fill(~kept[:, None, :, None], math.nan) for each in (key, value))
    out = cuda.attention(query, key, value, kept[:, None, None], enable_gqa=True, recipe=recipe)
    assert error(out[:, :, ::17], expected) < budget(cuda, recipe)


@pytest.mark.parametrize("recipe", ["exact", "auto"])
@pytest.mark.parametrize("keys", [KEYS, KEYS - 3])
def test_queries_that_are_padding_too_give_zeros(cuda, recipe, keys):
    query, key, value = (each[:, :, :keys] for each in operands(cuda, 128))
    kept = kept_keys(cuda, "two texts")[:, :keys]
    seen = kept[:, None, None] & kept[:, None, :, None]
    expected = exact_sdpa(query[:, :, ::17], key, value, kept[:, None, None], enable_gqa=True)
    for mask in (seen, additive(cuda, seen, -math.inf)):
        out, lse = cuda.attention(query, key, value, mask, enable_gqa=True, recipe=recipe, return_lse=True)
        assert error(out[:, :, ::17], expected * kept[:, None, ::17, None].to(expected)) < budget(
            cuda, recipe
        )
        assert torch.equal(lse.isinf(), ~kept[:, None].expand_as(lse))
        assert not out.transpose(1, 2)[~kept].any()


@pytest.mark.parametrize("recipe", ["exact", "auto"])
@pytest.mark.parametrize("change", ["a bias", "one element", "only the least float"])
def test_a_mask_that_nearly_pads_is_applied(native, recipe, change):
    tensors = operands(native, 128)
    mask = additive(native, kept_keys(native, "text first")[:, None, None], -math.inf)
    if change == "a bias":
        mask[1, ..., 300] = 8
    elif change == "one element":
        mask = mask.repeat(1, 1, tensors[0].shape[2], 1)
        mask[1, 0, 0, -1] = 8
    else:
        mask[1] = torch.finfo(native.dtype).min
    out = native.attention(*tensors, mask, enable_gqa=True, recipe=recipe)
    assert error(out[:, :, ::17], reference(*tensors, mask)) < native.tolerance


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("alone", [False, True])
def test_one_element_counts_anywhere_in_rows_that_are_not_aligned(cuda, dtype, alone):
    """A row sees all keys but one, or that one alone. Only that key has a value."""
    tokens = 1029
    zeros = cuda.put(torch.zeros(1, 1, tokens, 64))
    for number, key in enumerate([*range(36), 515, *range(tokens - 36, tokens)]):
        row, value = 100 + 7 * number, zeros.clone()
        seen = torch.ones(tokens, tokens, dtype=torch.bool, device="cuda")
        seen[row], seen[row, key], value[0, 0, key] = not alone, alone, 1
        mask = seen if dtype == torch.bool else torch.where(seen, 0, -math.inf).to(dtype)
        assert cuda.attention(zeros, zeros, value, mask, recipe="exact")[0, 0, row, 0] == alone


@pytest.mark.parametrize("recipe", ["exact", "auto"])
@pytest.mark.parametrize("kept", [slice(0, 3), slice(1000, 1020), slice(KEYS - 3, KEYS)], ids=str)
@pytest.mark.parametrize("beside_holes", [False, True])
def test_a_mask_of_queries_by_keys_may_leave_few_tokens(cuda, recipe, kept, beside_holes):
    query, key, value = operands(cuda, 128)
    seen = torch.zeros(2, 1, KEYS, KEYS, dtype=torch.bool, device="cuda")
    seen[:, :, kept, kept] = True
    seen[1, 0, 2001, 7] = beside_holes
    out = cuda.attention(query, key, value, seen, enable_gqa=True, recipe=recipe)
    expected = torch.zeros_like(out, dtype=torch.float64)
    expected[:, :, kept] = exact_sdpa(*(each[:, :, kept] for each in (query, key, value)), enable_gqa=True)
    expected[1, :, 2001] = beside_holes * value[1, :, 7].repeat_interleave(2, 0)
    assert error(out, expected) < budget(cuda, recipe)
    assert torch.equal(out.any(-1), expected.any(-1))


@pytest.mark.parametrize("recipe", ["exact", "auto"])
@pytest.mark.parametrize("tokens", [KEYS, KEYS - 3])
def test_nan_around_a_few_tokens_reaches_no_output_on_hopper(cuda, recipe, tokens):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("other cards may run another kernel")
    query, key, value = (each[:, :, :tokens] for each in operands(cuda, 128))
    kept = torch.zeros(tokens, dtype=torch.bool, device="cuda")
    kept[1000:1020] = True
    expected = exact_sdpa(*(each[:, :, kept] for each in (query, key, value)), enable_gqa=True)
    key, value = (each.masked_fill(~kept[:, None], math.nan) for each in (key, value))
    out = cuda.attention(query, key, value, kept & kept[:, None], enable_gqa=True, recipe=recipe)
    assert error(out[:, :, kept], expected) < budget(cuda, recipe)
    assert not out[:, :, ~kept].any()


def test_a_doubted_head_keeps_its_padding_and_its_lse(cuda):
    (query, key, value), kept = operands(cuda, 128), kept_keys(cuda, "text first")
    query[0, 1] *= 100
    out, lse = cuda.attention(
        query, key, value, kept[:, None, None], enable_gqa=True, recipe="auto", return_lse=True
    )
    own = query[:1, 1:2, ::17], key[:1, :1, kept[0]]
    assert error(out[:1, 1:2, ::17], exact_sdpa(*own, value[:1, :1, kept[0]])) < cuda.tolerance
    assert error(lse[:1, 1:2, ::17], exact_lse(*own)) < 1e-5
