"""`sparse_error`: its budget, what it leaves dense, and how it reaches a model."""

import math
import random

import pytest
import torch
from measures import error
from test_attention_promise import HARDSHIPS, Head, stacked

import narrowbit as nb

SHORTEST = {"cpu": 4096, "cuda": 16384}  # that is approximated


def smooth(heads, tokens, dim, shuffled=True):
    """Tokens that lie along a curve, as a picture's do. Their order hides that."""
    knots = torch.randn(2 * heads, dim, 12)
    places, contents = torch.nn.functional.interpolate(knots, tokens, mode="linear").mT.chunk(2)
    order = torch.randperm(tokens) if shuffled else slice(None)
    return [(each + 0.1 * torch.randn(each.shape))[None, :, order] for each in (places, places, contents)]


def errors(found, expected):
    return [error(*pair) for pair in zip(found.flatten(0, 1), expected.flatten(0, 1), strict=True)]


@pytest.mark.parametrize(
    ("recipe", "dtype"), [("exact", torch.float32), ("exact", torch.float16), ("int8", torch.bfloat16)]
)
def test_a_larger_budget_is_used_and_kept(recipe, dtype):
    tensors = [each.to(dtype) for each in smooth(1, 4200, 24)]
    dense = nb.attention(*tensors, recipe=recipe)
    small, large = (
        error(nb.attention(*tensors, recipe=recipe, sparse_error=budget), dense) for budget in (0.002, 0.1)
    )
    assert 0 < large < 0.1
    assert recipe == "int8" or small < min(0.002, large)


@pytest.fixture
def approximating(native):
    """The CPU, or a card that leaves blocks out."""
    if native.device == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("this card runs dense")
    return native


@pytest.mark.parametrize(
    ("recipe", "dtype", "dim"),
    [("exact", torch.float16, 24), ("int8", torch.bfloat16, 128), ("auto", torch.bfloat16, 64)],
)
def test_heads_of_a_batch_keep_the_budget(approximating, recipe, dtype, dim):
    queries, keys = (SHORTEST[approximating.device] + more for more in (37, 700))
    query, key, value = (
        each.view(2, 2, keys, dim).to(approximating.device, dtype) for each in smooth(4, keys, dim)
    )
    key[0, 1], value[0, 1] = torch.randn(2, keys, dim)
    tensors = query.repeat_interleave(2, 1)[:, :, :queries], key, value
    options = {"enable_gqa": True, "scale": 2 / dim}
    out, again = (nb.attention(*tensors, recipe=recipe, sparse_error=0.1, **options) for _ in range(2))
    found = errors(out, nb.attention(*tensors, recipe="exact", **options))
    assert max(found) < 0.1
    assert recipe != "exact" or min(found[4:]) > 0.003
    assert torch.equal(out, again)


def test_each_head_and_entry_chooses_for_itself():
    query, key, value = (each.view(2, 2, 4300, 16) for each in smooth(4, 4300, 16))
    query, value = query.repeat_interleave(2, 1)[:, :, :4133], value[..., :9].clone()
    value[0, 1] = torch.randn(4300, 9)
    value[0, 1] -= value[0, 1].mean(0)
    key[0, 1], lengths = torch.randn(4300, 16), torch.tensor([4101, 100], dtype=torch.int32)
    key[:, :, 4101:] = value[:, :, 4101:] = math.nan
    options = {"enable_gqa": True, "kv_lengths": lengths}
    out = nb.attention(query, key, value, sparse_error=0.05, **options)
    found = errors(out, nb.attention(query, key, value, **options))
    assert all(0 < each < 0.05 for each in found[:2])
    assert found[2:] == [0] * 6
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert torch.equal(nb.attention(query, key, value, sparse_error=0.05, **options), out)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("seed", range(20))
def test_the_budget_holds_on_hard_data(native, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    tokens = SHORTEST[native.device]
    head = Head(draw, tokens, tokens, 32, "cpu")
    if seed % 4:
        head.q, head.k, head.v = (each[0, 0] for each in smooth(1, tokens, 32))
    for hardship in (HARDSHIPS[seed % len(HARDSHIPS)], draw.choice(HARDSHIPS)):
        hardship(head)
    tensors = [each.to(native.device) for each in stacked([head], native.dtype)]
    budget = draw.choice([0.02, 0.1, 0.3])
    assert error(nb.attention(*tensors, sparse_error=budget), nb.attention(*tensors)) <= budget


@pytest.mark.parametrize("queries", [slice(None), slice(-200), slice(200, None)])
def test_the_budget_holds_where_a_few_tokens_attend_to_themselves(native, queries):
    tokens = SHORTEST[native.device] + 304
    query, key, value = smooth(1, tokens, 16)
    marks = torch.randn(1, 1, tokens, 112).sign() * 0.5
    rare = (torch.arange(tokens) % (tokens // 4400 * 1000) == 300)[:, None]
    others = torch.randn(marks.shape).sign() * 0.5
    query, key = torch.cat([query.flip(2), marks.where(rare, others)], 3), torch.cat([key, marks], 3)
    tensors = [native.put(each) for each in (query[:, :, queries], key, value + 3 * rare)]
    sparse, dense = (nb.attention(*tensors, scale=0.7, sparse_error=each) for each in (0.05, None))
    assert error(sparse, dense) < 0.05
    assert native.device == "cuda" or not torch.equal(sparse, dense)


@pytest.mark.parametrize(("which", "value"), [(0, math.nan), (1, math.nan), (2, math.nan), (2, math.inf)])
def test_nan_goes_where_it_goes_in_a_dense_call(native, which, value):
    tensors = [native.put(each) for each in smooth(1, SHORTEST[native.device], 8)]
    tensors[which][0, 0, 1234, 3] = value
    out, dense = nb.attention(*tensors, sparse_error=0.1), nb.attention(*tensors)
    assert torch.equal(out.isfinite(), dense.isfinite())
    assert (out - dense).nan_to_num(0, 0, 0).norm() <= 0.1 * dense.nan_to_num(0, 0, 0).norm()


@pytest.mark.parametrize(
    "options",
    [{"is_causal": True}, {"softcap": 5.0}, {"attn_mask": torch.arange(16384) > 9}, {"window": (9, 9)}],
)
def test_other_calls_run_dense(native, options):
    tensors = [native.put(each) for each in smooth(1, SHORTEST[native.device], 8)]
    if "attn_mask" in options:
        options = {"attn_mask": native.put(options["attn_mask"][: tensors[1].shape[2]])}
    assert torch.equal(nb.attention(*tensors, sparse_error=0.1, **options), nb.attention(*tensors, **options))


def test_cuda_runs_a_short_call_dense(cuda):
    tensors = [cuda.put(each) for each in smooth(1, 4096, 64)]
    assert torch.equal(nb.attention(*tensors, sparse_error=0.1), nb.attention(*tensors))


def test_vulkan_refuses(vulkan):
    with pytest.raises(nb.UnsupportedError, match="takes no sparse_error"):
        vulkan.attention(*[vulkan.normal(1, 1, 8, 16)] * 3, sparse_error=0.1)


@pytest.mark.parametrize("budget", [-0.1, 1, math.nan, "0.1", True])
def test_a_bad_budget_is_refused(budget):
    for call in (
        lambda: nb.attention(*[torch.ones(1, 1, 4, 8)] * 3, sparse_error=budget),
        lambda: nb.optimize(Model(), sparse_error=budget),
        lambda: nb.recipe("auto", sparse_error=budget).__enter__(),
    ):
        with pytest.raises((ValueError, TypeError), match="sparse_error"):
            call()


class Attention(torch.nn.Module):
    def forward(self, query, key, value):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention()

    def forward(self, *tensors):
        return self.attention(*tensors)


def test_a_model_takes_a_budget_and_keeps_it(tmp_path):
    model, loaded, tensors = Model(), Model(), smooth(1, 4096, 8)
    with pytest.raises(ValueError, match="sparse_error"):
        nb.optimize(model, attention=None, sparse_error=0.1)
    nb.optimize(model, sparse_error=0.1)
    nb.save(model, tmp_path)
    nb.load(loaded, tmp_path)
    dense, sparse, closer = (nb.attention(*tensors, sparse_error=each) for each in (None, 0.1, 0.001))
    assert not torch.equal(sparse, dense)
    assert not torch.equal(sparse, closer)
    for each in (model, loaded, torch.compile(model, backend="eager", fullgraph=True)):
        assert torch.equal(each(*tensors), sparse)
        with nb.recipe("exact"):
            assert torch.equal(each(*tensors), dense)
        with nb.recipe("exact", sparse_error=0.001):
            assert torch.equal(each(*tensors), closer)
