"""Masks that the graph builds become attention's options, as far as that can be proved."""

import math

import pytest
import tiny
import torch
import torch.nn.functional as F
from lowering import TOKENS, Lowered, qkv
from measures import error

import narrowbit as nb
from narrowbit.graph.passes.nodes import operands, value

LOWEST = torch.finfo(torch.float32).min


def positions(queries=TOKENS, keys=TOKENS):
    return torch.arange(queries)[:, None], torch.arange(keys)[None]


def masked(check, build, queries=TOKENS):
    """The call that SDPA becomes under build(query positions, key positions, a mask of keys)."""

    def attend(q, k, v, real):
        return F.scaled_dot_product_attention(q[:, :, :queries], k, v, build(*positions(queries), real))

    real = torch.rand(2, 1, 1, TOKENS) > 0.3
    real[..., 0] = True
    call = check(attend, *qkv(), real).only("attention")
    mask = call["attn_mask"] and tuple(value(call["attn_mask"]).shape[2:])
    return mask, call["is_causal"] and call["causal_align"], call["window_left"]


def one_sequence(q, k, _):
    places = torch.arange(TOKENS)[None]
    sequences = (torch.diff(places, prepend=places[:, :1] - 1, dim=-1) != 1).cumsum(-1)
    return (k <= q) & (sequences[q * 0, q] == sequences[k * 0, k])


def two_sequences(q, k, _):
    places = torch.arange(TOKENS)[None] % 10
    sequences = (torch.diff(places, prepend=places[:, :1] - 1, dim=-1) != 1).cumsum(-1)
    return (k <= q) & (sequences[q * 0, q] == sequences[k * 0, k])


def by_position(q, k, real, step=1, moved=0):
    """Causal in the positions of packed sequences, which may hold anything."""
    places = real[0, 0].cumsum(-1) * step % 7
    sequences = (torch.diff(places, prepend=places[:, :1] - step, dim=-1) != step).cumsum(-1)
    if moved:
        places *= moved
    return (places[k * 0, k] <= places[q * 0, q]) & (sequences[q * 0, q] == sequences[k * 0, k])


def written_through_a_view(q, k, _):
    bias = torch.zeros(TOKENS, TOKENS)
    bias.diagonal().fill_(3)
    return bias


def moved_positions(q, k, _):
    k += 1
    return k <= q + 3


CAUSAL = None, "top_left", -1
WHOLE = TOKENS, TOKENS
KEPT = WHOLE, False, -1
MASKS = {
    "ranges": (lambda q, k, _: k <= q, CAUSAL),
    "strict": (lambda q, k, _: ~(q + 1 <= k), CAUSAL),
    "triangle": (lambda *_: ~torch.ones(WHOLE, dtype=torch.bool).triu(1), CAUSAL),
    "cast triangle": (lambda *_: torch.ones(WHOLE).tril().half().bool(), CAUSAL),
    "compared triangle": (
        lambda *_: torch.zeros(WHOLE).masked_fill(torch.ones(WHOLE).tril() == 0, -math.inf),
        CAUSAL,
    ),
    "added triangle": (lambda *_: torch.ones(WHOLE).tril(), KEPT),
    "additive": (lambda *_: torch.full(WHOLE, -math.inf).triu(1), CAUSAL),
    "finite": (lambda q, k, _: torch.where(k <= q, 0.0, LOWEST), CAUSAL),
    "one sequence": (one_sequence, CAUSAL),
    "always true": (lambda q, k, _: (q >= 0) & (k < TOKENS), (None, False, -1)),
    "window": (lambda q, k, _: (k <= q) & (k > q - 8), (None, "top_left", 7)),
    "padding": (lambda q, k, real: (k <= q) & real, ((1, TOKENS), "top_left", -1)),
    "two sequences": (two_sequences, (WHOLE, "top_left", -1)),
    "by position": (by_position, (WHOLE, "top_left", -1)),
    "by falling position": (lambda *given: by_position(*given, step=-1), KEPT),
    "by overwritten position": (lambda *given: by_position(*given, moved=-1), KEPT),
    "padded window": (
        lambda q, k, real: (k <= q) & (k > q - 30) & (k >= q - 9) & real,
        (WHOLE, "top_left", 9),
    ),
    "another diagonal": (lambda *_: ~torch.ones(WHOLE, dtype=torch.bool).triu(2), KEPT),
    "padding alone": (lambda q, k, real: (q >= 0) & real, ((1, TOKENS), False, -1)),
    "almost always true": (lambda q, k, _: (q >= 1) | (k < TOKENS - 1), KEPT),
    "all keys but one": (lambda q, k, _: (q >= 0) & (k < TOKENS - 1), ((1, TOKENS), False, -1)),
    "transposed": (lambda q, k, _: (k <= q).transpose(0, 1), KEPT),
    "prefix": (lambda q, k, _: (k <= q) | (k < 4), KEPT),
    "strided": (lambda q, k, _: 2 * k <= q, KEPT),
    "rounded": (lambda q, k, _: (k + 500).bfloat16() <= (q + 500).bfloat16(), KEPT),
    "small": (lambda *_: torch.full(WHOLE, -2.0).triu(1), KEPT),
    "finite with padding": (lambda q, k, real: torch.where((k <= q) & real, 0.0, LOWEST), KEPT),
    "written through a view": (written_through_a_view, KEPT),
    "moved positions": (moved_positions, KEPT),
}


@pytest.mark.parametrize("name", MASKS)
def test_what_a_mask_becomes(check, name):
    build, expected = MASKS[name]
    assert masked(check, build) == expected


def test_queries_at_the_end_of_the_keys(check):
    assert masked(check, lambda q, k, _: k <= q + (TOKENS - 5), 5) == (None, "bottom_right", -1)


def test_hidden_scores_of_hand_written_attention(check):
    def attend(q, k, v):
        hidden = torch.ones(WHOLE, dtype=torch.bool).triu(1)
        return (q @ k.mT / 8).masked_fill(hidden, -math.inf).softmax(-1) @ v

    call = check(attend, *qkv()).only("attention")
    assert (call["attn_mask"], call["is_causal"]) == (None, True)


def test_a_call_that_goes_to_pytorch_keeps_what_its_mask_became():
    class Windowed(torch.nn.Module):
        def forward(self, heads, real):
            q, k = positions(5)
            turned = torch.cat([-heads[..., 160:], heads[..., :160]], -1)
            keys = F.rms_norm(heads, (320,), real.new_full((320,), 2.0, dtype=heads.dtype), 1e-6)
            query = (heads * heads[0, 0] + turned * heads[0, 1])[:, :, :5]
            return F.scaled_dot_product_attention(query, keys, heads, (k <= q + 19) & (k > q + 9) & real)

    model, inputs = Windowed(), (torch.randn(1, 2, TOKENS, 320), torch.arange(TOKENS) != 15)
    expected = model(*inputs)
    nb.optimize(model, attention="int8")
    with torch.no_grad(), pytest.warns(UserWarning, match="left an attention call"):
        lowered = Lowered("dynamo", model, *inputs)
    assert lowered.only("rotated_attention")["window_left"] == 9
    assert error(lowered.result, expected) < 1e-5


@pytest.mark.parametrize(("given", "mask"), [("attention_mask", (1, TOKENS)), ("position_ids", WHOLE)])
def test_a_models_padding_and_packing_are_kept(given, mask):
    model, inputs = tiny.llama(use_cache=False)
    real = torch.ones_like(inputs["input_ids"])
    real[0, :3] = 0
    inputs[given] = real if given == "attention_mask" else (torch.arange(TOKENS) % 10).expand(2, -1)
    expected = tiny.run(model, inputs)[real.bool()]
    nb.optimize(model, weight_format=None)
    with torch.no_grad():
        lowered = Lowered("dynamo", lambda **inputs: tiny.run(model, inputs), **inputs)
    assert error(lowered.result[real.bool()], expected) < 1e-4
    calls = [operands(node) for node in lowered.nodes("narrowbit::rotated_attention")]
    assert [(value(call["attn_mask"]).shape[2:], call["is_causal"]) for call in calls] == [(mask, True)] * 2
