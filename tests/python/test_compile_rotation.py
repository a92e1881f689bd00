"""The norms and RoPE that attention takes in, and those that it must leave alone."""

import pytest
import torch
import torch.nn.functional as F
from lowering import TOKENS, WIDTH, Lowered, layer_norm, lowered_and_equal, rms
from measures import error

from narrowbit.graph.passes.nodes import value

HALF = WIDTH // 2


def halves(x):
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), dim=-1)


def interleaved(x):
    real, imaginary = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return torch.stack([-imaginary, real], dim=-1).flatten(3)


def rope(x, cos, sin, turn=halves):
    return (x.float() * cos + turn(x).float() * sin).to(x.dtype)


def in_pairs(x, cos, sin, allocate=torch.empty_like, writes=2):
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin, out = cos[..., 0::2], sin[..., 1::2], allocate(x)
    out[..., 0::2] = first * cos - second * sin
    if writes == 2:
        out[..., 1::2] = first * sin + second * cos
    return out


def pairs(x):
    return torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))


def angles(cos, sin):
    return torch.complex(cos[..., :HALF], sin[..., :HALF])


def as_complex(x, cos, sin):
    return torch.view_as_real(pairs(x) * angles(cos, sin)).flatten(3).type_as(x)


def by_halves(x, cos, sin):
    (first, second), cos, sin = x.chunk(2, -1), cos[..., :HALF], sin[..., :HALF]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def added_in_place(x, cos, sin):
    split, cos, sin = x.unflatten(-1, (2, -1)).float(), cos[..., None, :HALF], sin[..., None, :HALF]
    out = split * cos
    out[..., :1, :].addcmul_(-sin, split[..., 1:, :])
    out[..., 1:, :].addcmul_(sin, split[..., :1, :])
    return out.flatten(3).to(x.dtype)


def by_matrices(x, cos, sin):
    matrices = torch.cat([cos, sin], -1).unflatten(-1, (-1, 2, 2))
    columns = x.float().unflatten(-1, (-1, 1, 2))
    return (matrices[..., 0] * columns[..., 0] + matrices[..., 1] * columns[..., 1]).flatten(3).type_as(x)


def partly(x, cos, sin, turn):
    return torch.cat([rope(x[..., :16], cos[..., :16], sin[..., :16], turn), x[..., 16:]], -1)


def but_the_first_tokens(x, cos, sin):
    return torch.cat([x[:, :5], rope(x[:, 5:], cos[5:], sin[5:])], 1)


def rotated(check, rotate, dtype=torch.float32, batch=2):
    """Lowers attention on rotate(x [batch, tokens, heads, dim], a weight per head, cos, sin)."""

    def attend(q, k, *rest):
        query, key = (rotate(each, *rest).transpose(1, 2) for each in (q, k))
        return F.scaled_dot_product_attention(query, key, q.transpose(1, 2))

    heads = [torch.randn(batch, TOKENS, 3, WIDTH).to(dtype) for _ in range(2)]
    tables = [torch.rand(TOKENS, 1, WIDTH) for _ in range(2)]
    tolerance = 1e-5 if dtype == torch.float32 else 0.02
    return check(attend, *heads, torch.rand(3, WIDTH).to(dtype), *tables, tolerance=tolerance)


def across_heads(x, weight):
    return F.rms_norm(x.flatten(2), (3 * WIDTH,), weight.flatten(), 0.5).unflatten(2, (3, -1))


# The norm's width, and the pairing.
ROTATIONS = {
    (None, "halves"): lambda x, _, *tables: rope(x, *tables),
    (WIDTH, "interleaved"): lambda x, weight, *tables: rope(weight[0] * rms(x), *tables, interleaved),
    (WIDTH, "halves"): lambda x, weight, cos, sin: rope(
        F.rms_norm(x, (WIDTH,), weight[0], 0.5).transpose(1, 2), cos[:, 0], sin[:, 0]
    ).permute(0, 2, 1, 3),
    (3 * WIDTH, None): lambda x, weight, *_: across_heads(x, weight),
    (3 * WIDTH, "interleaved"): lambda x, weight, *tables: in_pairs(across_heads(x, weight), *tables),
    (None, "interleaved"): lambda x, weight, *tables: rope(layer_norm(x, weight[0]), *tables, interleaved),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("expected", ROTATIONS, ids=str)
def test_attention_takes_in_the_norm_and_rope(check, expected, dtype):
    call = rotated(check, ROTATIONS[expected], dtype).only("rotated_attention")
    for side in ("query", "key"):
        weight = call[f"{side}_weight"]
        assert (weight and len(value(weight)), call[f"{side}_pairing"]) == expected


SPELLINGS = {
    "complex": (as_complex, "interleaved"),
    "by halves": (by_halves, "halves"),
    "added in place": (added_in_place, "halves"),
    "by matrices": (by_matrices, "interleaved"),
    "some channels": (lambda *given: partly(*given, interleaved), "interleaved"),
    "some tokens": (but_the_first_tokens, "halves"),
    "the other way": (lambda *given: rope(*given, lambda x: -halves(x)), "halves"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_of_rope_follows_a_norm_of_one_plus_its_weight(check, name):
    turn, pairing = SPELLINGS[name]

    def rotate(x, weight, *tables):
        return turn((rms(x.float()) * (1 + weight[0].float())).type_as(x), *tables)

    lowered = rotated(check, rotate)
    call = lowered.only("rotated_attention")
    assert (call["query_pairing"], call["key_pairing"]) == (pairing, pairing)
    assert not lowered.nodes("rsqrt")


def normed(x, weight, epsilon=0.5):
    return F.rms_norm(x, (WIDTH,), weight, epsilon)


def joint(each_run, all_runs=lambda x, *_: x):
    """Rotates two runs of tokens, each with a weight of its own, and joins them."""

    def rotate(x, weight, cos, sin):
        runs = [
            each_run(place, x[:, run].flip(1), weight[place], cos[run], sin[run])
            for place, run in enumerate((slice(9), slice(9, None)))
        ]
        return all_runs(torch.cat(runs, 1), cos, sin)

    return rotate


# How many norms stay outside, and the pairing.
JOINT = {
    "norms": (joint(lambda _, x, weight, *__: normed(x, weight)), 0, "interleaved"),
    "norms, then RoPE": (joint(lambda _, x, weight, *__: normed(x, weight), rope), 0, "halves"),
    "RoPE of each": (
        joint(lambda _, x, weight, *tables: as_complex(normed(x, weight), *tables)),
        0,
        "interleaved",
    ),
    "RoPE of one": (
        joint(
            lambda place, x, weight, *tables: rope(normed(x, weight), *tables) if place else normed(x, weight)
        ),
        0,
        "halves",
    ),
    "two epsilons": (joint(lambda place, x, weight, *_: normed(x, weight, 0.5 + place), rope), 4, "halves"),
    "a norm of one": (
        joint(lambda place, x, weight, *_: normed(x, weight) if place else x, rope),
        2,
        "halves",
    ),
    "two pairings": (
        joint(
            lambda place, x, weight, *tables: rope(normed(x, weight), *tables, (halves, interleaved)[place])
        ),
        4,
        None,
    ),
}


@pytest.mark.parametrize("name", JOINT)
def test_joint_attention_takes_in_what_its_runs_of_tokens_have_alike(check, name):
    rotate, norms, pairing = JOINT[name]
    lowered = rotated(check, rotate, batch=1)
    assert len(lowered.nodes("rms_norm")) == norms
    assert [node.args[-1] for node in lowered.nodes("narrowbit::rotated_attention")] == [pairing] * bool(
        pairing
    )


def test_runs_of_tokens_may_have_angles_for_each_batch_entry():
    def attend(q, k, cos, sin):
        runs = [as_complex(q[:, :9], cos[0, :9], sin[0, :9]), as_complex(k[:, 9:], cos[:, 9:], sin[:, 9:])]
        return F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (torch.cat(runs, 1), k, q)))

    inputs = [torch.randn(2, TOKENS, heads, WIDTH) for heads in (3, 3, 1, 1)]
    call = lowered_and_equal("dynamo", attend, *inputs).only("rotated_attention")
    assert value(call["query_cos"]).shape == (2, TOKENS, WIDTH)


def heads_overwritten(x, _, cos, sin):
    x.mul_(cos).addcmul_(halves(x), sin)
    return x


def table_overwritten(x, _, cos, sin):
    result = rope(x, cos, sin)
    cos.neg_()
    return result


def pairs_written_again(x, _, cos, sin):
    result = in_pairs(x, cos, sin)
    result[..., 0] = 1
    return result


NO_ROTATION = {
    "other pairs": lambda x, _, *tables: rope(x, *tables, lambda x: halves(x).flip(-1)),
    "another tensor": lambda x, _, *tables: rope(x, *tables, lambda x: halves(x + 1)),
    "other heads": lambda x, _, *tables: rope(
        x, *tables, lambda x: halves(torch.cat([x[:, :, 1:], x[:, :, :1]], 2))
    ),
    "a table per head": lambda x, weight, _, sin: rope(x, weight, sin),
    "one angle for all channels": lambda x, _, cos, sin: rope(x, cos[..., :1], sin[..., :1]),
    "a norm with a shift": lambda x, weight, *_: rms(x) * weight[0] + weight[1],
    "halves of a part": lambda x, _, *tables: partly(x, *tables, halves),
    "a term with no channel": lambda x, _, cos, sin: rope(x, cos, sin) + sin,
    "turned twice": lambda x, _, cos, sin: x * cos + halves(x) * sin + interleaved(x) * sin,
    "a conjugate channel": lambda x, _, cos, sin: torch.view_as_real(
        pairs(x).conj() * angles(cos, sin)
    ).flatten(3),
    "half written": lambda x, _, cos, sin: in_pairs(x, cos, sin, torch.zeros_like, 1),
    "the heads overwritten": heads_overwritten,
    "a weight per head": lambda x, weight, *_: rms(x) * weight,
    "a norm over tokens": lambda x, weight, *_: rms(x, 1) * weight[0],
    "table overwritten": table_overwritten,
    "pairs written again": pairs_written_again,
}


@pytest.mark.parametrize("name", NO_ROTATION)
def test_what_is_not_a_rotation(check, name):
    lowered = rotated(check, NO_ROTATION[name])
    assert all(
        node.args[-1] is node.args[-5] is None for node in lowered.nodes("narrowbit::rotated_attention")
    )


@pytest.mark.parametrize("conjugate", [False, True])
def test_complex_rope_that_attention_cannot_take_becomes_real(check, conjugate):
    def rotate(x, cos, sin):
        table = angles(cos, sin).conj() if conjugate else angles(cos, sin)
        return torch.view_as_real(table * pairs(x)).flatten(3)

    lowered = check(rotate, torch.randn(2, 2, 3, WIDTH), torch.rand(3, WIDTH), torch.rand(3, WIDTH))
    assert len(lowered.nodes("view_as_complex")) == conjugate


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("reused", [False, True])
def test_rope_with_angles_for_each_head_loses_its_writes(check, reused, dtype):
    def rotate(x, cos, sin):
        heads, cos, sin = (each.transpose(1, 2) for each in (x, cos, sin))
        split, cos, sin = heads.unflatten(-1, (2, -1)).float(), cos.unsqueeze(-2), sin.unsqueeze(-2)
        out = split * cos
        out[..., :1, :].addcmul_(-sin, split[..., 1:, :])
        halfway = out.amax() if reused else 1
        out[..., 1:, :].addcmul_(sin, split[..., :1, :])
        return out.flatten(3).transpose(1, 2).view(2, TOKENS, -1) * halfway

    tables = [torch.rand(2, TOKENS, 3, HALF) for _ in range(2)]
    lowered = check(rotate, torch.randn(2, TOKENS, 3, WIDTH).to(dtype), *tables)
    assert len(lowered.nodes("addcmul")) == 2 * reused


def test_keys_that_a_cache_keeps_are_rotated_outside():
    def attend(q, k, cos, sin):
        key = rope(k, cos, sin)
        return F.scaled_dot_product_attention(rope(q, cos, sin), key, k), key

    inputs = [torch.randn(2, 3, TOKENS, WIDTH) for _ in range(2)] + [
        torch.rand(TOKENS, WIDTH) for _ in range(2)
    ]
    lowered = Lowered("dynamo", attend, *inputs)
    call = lowered.only("rotated_attention")
    assert (call["query_pairing"], call["key_pairing"]) == ("halves", None)
    assert all(error(*pair) < 1e-5 for pair in zip(lowered.result, attend(*inputs), strict=True))
