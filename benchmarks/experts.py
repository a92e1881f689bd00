"""Times one layer's experts, from routed tokens to the weighted sum, beside transformers' and other products.

    python benchmarks/experts.py [--humming]

The bf16 column is the faster of transformers' `grouped_mm` and, for one token, `batched_mm`. The peers run
their two products alone, on routing that is already sorted: PyTorch's in FP8 with fast sums, and with
--humming those of the package humming-kernels. Times are in microseconds.
"""

import argparse
import copy
import functools
import math
from typing import Any, NamedTuple

import timing
import torch
from tabulate import tabulate
from torch import Tensor
from transformers import Qwen3MoeConfig
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import narrowbit as nb

ROUTINGS = 8  # that few tokens rotate through, so that L2 is cold
FEW_TOKENS = 16
OURS = ("Default", "4bit")
# The configurations of the weights and of the inputs.
HUMMING: dict[str, tuple[dict[str, Any], dict[str, Any] | None]] = {
    "Humming INT8": ({"dtype": "int8"}, {"dtype": "int8"}),
    "Humming 4 bits": ({"dtype": "uint4", "group_size": 64, "has_zero_point": True}, None),
}


class Shape(NamedTuple):
    """A model's experts, and the (tokens, whether their routing is uneven) to time."""

    name: str
    experts: int
    top: int
    outer: int
    inner: int
    loads: tuple[tuple[int, bool], ...]


SHAPES = (
    Shape(
        "Qwen3-30B", 128, 8, 2048, 768, ((1, False), (16, False), (256, False), (4096, False), (4096, True))
    ),
    Shape("Mixtral", 8, 2, 4096, 14336, ((1, False), (4096, False))),
)


def layers(shape: Shape) -> list[Any]:
    """transformers' module in bf16, and copies with the default weights and with four bits."""
    config = Qwen3MoeConfig(
        num_experts=shape.experts, hidden_size=shape.outer, moe_intermediate_size=shape.inner
    )
    with torch.device("meta"):
        floats: Any = Qwen3MoeExperts(config)
    floats = floats.bfloat16().to_empty(device="cuda").requires_grad_(False)
    for weight in floats.parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5)
    made = [floats]
    for weight_format in ("auto", "4bit"):
        made.append(copy.deepcopy(floats))
        nb.optimize(made[-1], weight_format=weight_format, rounding="nearest", strict=True)
    return made


def route(shape: Shape, tokens: int, uneven: bool) -> tuple[Tensor, Tensor]:
    """Uneven routing chooses an expert about as often as one over its rank."""
    odds = torch.arange(1, shape.experts + 1, device="cuda").pow(-1.0 if uneven else 0.0)
    indices = torch.multinomial(odds.expand(tokens, -1), shape.top)
    return indices, timing.normal(tokens, shape.top).softmax(-1)


def grouped_products(stacks: list[Tensor], indices: Tensor) -> timing.Call:
    """PyTorch's two FP8 products for this routing."""
    ends = torch.bincount(indices.flatten(), minlength=len(stacks[0])).cumsum(0).int()
    rows = indices.numel()
    operands = [
        (
            timing.normal(rows, stack.shape[2]).to(stack.dtype), stack.mT, torch.ones(rows, device="cuda"),
            torch.ones(stack.shape[:2], device="cuda"), ends,
        )
        for stack in stacks
    ]  # fmt: skip
    return lambda: [
        torch._scaled_grouped_mm(*each, out_dtype=torch.bfloat16, use_fast_accum=True) for each in operands
    ]


def humming_layers(floats: Any, weight: dict[str, Any], input: dict[str, Any] | None) -> list[Any]:
    """Humming's two layers for these experts."""
    from humming.layer import HummingLayer

    made = []
    for stack in floats.parameters():
        count, rows, columns = stack.shape
        layer = HummingLayer(
            shape_n=rows, shape_k=columns, weight_config=dict(weight), input_config=input and dict(input),
            num_experts=count, torch_dtype=torch.bfloat16,
        ).cuda()  # fmt: skip
        layer.load_from_unquantized(stack.data)
        layer.transform()
        made.append(layer)
    return made


def humming_products(pair: list[Any], indices: Tensor) -> timing.Call:
    """Those layers' calls for this routing, in the configurations that Humming chooses."""
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    calls = []
    for layer, top in zip(pair, (indices.shape[1], 1), strict=True):
        tuning = get_heuristics_config(layer.humming_config, indices.numel(), gemm_type="indexed")
        *_, rows, owners, count = generate_moe_tensors(
            indices, layer.num_experts, "indexed", tuning["block_shape"][0]
        )
        call = functools.partial(
            layer, timing.normal(indices.numel() // top, layer.shape_k), sorted_ids=rows, expert_ids=owners,
            num_tokens_padded=count, top_k=top, compute_config={"gemm_type": "indexed"}, tuning_config=tuning,
        )  # fmt: skip
        calls.append(call)
    return lambda: [call() for call in calls]


class Contenders:
    """Each one's weights for a shape."""

    def __init__(self, shape: Shape, humming: bool) -> None:
        self._shape = shape
        self._floats, *self._ours = layers(shape)
        self._fp8 = [
            (stack * stack.shape[-1] ** 0.5).to(torch.float8_e4m3fn) for stack in self._floats.parameters()
        ]
        self._humming = {name: humming_layers(self._floats, *HUMMING[name]) for name in HUMMING if humming}

    def calls(self, tokens: int, uneven: bool) -> dict[str, timing.Call]:
        """On fresh tokens."""
        input, (indices, weights) = (
            timing.normal(tokens, self._shape.outer),
            route(self._shape, tokens, uneven),
        )
        ways = ["grouped_mm", "batched_mm"][: 2 if tokens == 1 else 1]
        whole = {way: functools.partial(ALL_EXPERTS_FUNCTIONS[way], self._floats) for way in ways}
        whole |= dict(zip(OURS, self._ours, strict=True))
        return {
            **{name: functools.partial(run, input, indices, weights) for name, run in whole.items()},
            "PyTorch FP8": grouped_products(self._fp8, indices),
            **{name: humming_products(pair, indices) for name, pair in self._humming.items()},
        }

    def row(self, tokens: int, uneven: bool) -> dict[str, object]:
        """One line of the table."""
        size = int(timing.COLD_BYTES / ROUTINGS if tokens <= FEW_TOKENS else 2 * timing.COLD_BYTES)
        found = timing.compare(lambda: (list(self.calls(tokens, uneven).values()), size))
        times = dict(zip(self.calls(tokens, uneven), found, strict=True))
        floats = min(times.pop("grouped_mm"), times.pop("batched_mm", math.inf))
        load = {"Model": self._shape.name, "Tokens": tokens, "Routing": "uneven" if uneven else "even"}
        return {**load, "bf16": floats, **times, **{f"{name}, x": floats / times[name] for name in OURS}}


def main() -> None:
    """Prints the table."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--humming", action="store_true")
    humming, rows = parser.parse_args().humming, []
    with torch.no_grad():
        for shape in SHAPES:
            contenders = Contenders(shape, humming)
            rows += [contenders.row(*load) for load in shape.loads]
    print(torch.cuda.get_device_name(), tabulate(rows, "keys", "github", floatfmt=".2f"), sep="\n")


if __name__ == "__main__":
    main()
