"""A block that no library has, with names and spellings of its own, gets every fusion."""

import pytest
import torch
import torch.nn.functional as F
from lowering import Lowered
from measures import error
from torch import nn

import narrowbit as nb
from narrowbit.compile import backend
from narrowbit.graph.passes.nodes import is_tensor, kind, operands, value

WIDTH, DIM = 128, 64


class Level(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.excess = nn.Parameter(torch.randn(width) / 4)

    def forward(self, x):
        wide = x.float()
        return (
            wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * (self.excess.float() + 1)
        ).type_as(x)


class Side(nn.Module):
    """One kind of token: its way into attention, and its way out."""

    def __init__(self):
        super().__init__()
        self.ask, self.offer, self.give = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.calm_ask, self.calm_offer, self.settle = Level(DIM), Level(DIM), Level(WIDTH)
        self.absorb = nn.Linear(WIDTH, WIDTH)
        self.widen, self.narrow = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.tweak_in = nn.Parameter(torch.randn(8, WIDTH) / 16)
        self.tweak_out = nn.Parameter(torch.randn(WIDTH, 8) / 16)

    def speak(self, x, mood, spin):
        x = torch.layer_norm(x, [WIDTH]) * (mood[0] + 1) + mood[1]
        given = self.give(x) + 0.5 * F.linear(F.linear(x, self.tweak_in), self.tweak_out)
        asked, offered, given = (
            each.view(1, x.size(1), -1, DIM) for each in (self.ask(x), self.offer(x), given)
        )
        return spin(self.calm_ask(asked)), spin(self.calm_offer(offered)), given

    def listen(self, x, heard, mood):
        x = x + self.absorb(heard) * mood[2]
        amount, knob = self.widen(self.settle(x)).chunk(2, -1)
        return torch.addcmul(x, self.narrow(amount * (knob * knob.sigmoid())), mood[3])


class Duet(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.dots = Side(), Side()

    def forward(self, words, dots, mood, cos, sin):
        def spin(heads):
            left, right = heads.split(DIM // 2, -1)
            return torch.cat([left * cos - right * sin, left * sin + right * cos], -1)

        runs = zip(
            self.words.speak(words, mood, lambda heads: heads), self.dots.speak(dots, mood, spin), strict=True
        )
        asked, offered, given = (torch.cat(pair, 1).permute(0, 2, 1, 3) for pair in runs)
        heard = ((asked @ offered.mT / 8).softmax(-1) @ given).transpose(1, 2).flatten(2)
        count = words.size(1)
        return self.words.listen(words, heard[:, :count], mood), self.dots.listen(
            dots, heard[:, count:], mood
        )


def duet(device="cpu", dtype=torch.float32, **options):
    block = Duet().to(device, dtype).requires_grad_(False)
    nb.optimize(block, attention=None, input_format="int8_row", **options)
    for layer in block.modules():
        if isinstance(layer, nb.QuantizedLinear):
            layer.set_weight(layer.quantized.unpack())  # as on a GPU
    return block


def inputs(words, dots):
    shapes = (1, words, WIDTH), (1, dots, WIDTH), (4, 1, 1, WIDTH), (dots, 1, DIM // 2), (dots, 1, DIM // 2)
    return [torch.randn(shape) for shape in shapes]


def passes_over_tokens(lowered, tokens):
    """The nodes, other than ours, that write a tensor with a row of the block's width for each token."""
    return [
        node.name
        for node in lowered.module.graph.nodes
        if node.op.startswith("call")
        and is_tensor(node)
        and not kind(node).startswith("narrowbit::")
        and kind(node) not in ("getitem", "slice", "unflatten", "flatten", "transpose", "permute")
        and value(node).numel() >= tokens * WIDTH
    ]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_block_of_ones_own_gets_every_fusion(dynamic):
    block, given = duet(), inputs(20, 36)
    for tensor, axis in zip(given, (1, 1, None, 0, 0), strict=True):
        if dynamic and axis is not None:
            torch._dynamo.mark_dynamic(tensor, axis)
    with torch.no_grad():
        lowered = Lowered("dynamo", block, *given)
        with torch.compiler.set_stance("fail_on_recompile"):
            given = inputs(7, 50) if dynamic else given
            assert max(map(error, lowered.run(*given), block(*given))) < 0.01

    attention = lowered.only("rotated_attention")
    assert all(
        attention[f"{side}_weight"] and attention[f"{side}_pairing"] == "halves" for side in ("query", "key")
    )
    assert [operands(node)["norm"] for node in lowered.nodes("narrowbit::transform")] == ["layer"] * 2 + [
        "rms"
    ] * 2
    assert len(lowered.nodes("narrowbit::linear_among")) == 3
    calls = [operands(node) for node in lowered.nodes("narrowbit::linear")]
    assert sum(call["epilogue"] == "silu" and bool(call["up_data"]) for call in calls) == 2
    assert sum(bool(call["residual"]) for call in calls) == 4
    assert (
        sum(
            bool(operands(node)["branch_up"]) for node in lowered.module.graph.nodes if "linear" in kind(node)
        )
        == 2
    )
    if not dynamic:
        assert not passes_over_tokens(lowered, 36)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_block_compiles_on_a_gpu(cuda, dynamic):
    block = duet(cuda.device, cuda.dtype)
    torch.compiler.reset()
    compiled = torch.compile(block, backend=backend, fullgraph=True, dynamic=dynamic)
    with torch.no_grad():
        given = [cuda.put(each) for each in inputs(77, 300)]
        assert max(map(error, compiled(*given), block(*given))) < 0.03
