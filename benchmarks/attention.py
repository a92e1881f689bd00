"""Attention beyond `narrowbit bench`: errors, padding, packed texts, batches, passes and FlashAttention-2."""

import argparse
import json
import statistics
import subprocess
from collections.abc import Callable
from functools import partial

import torch
from timing import COLD_BYTES, ROUNDS, Call, Contest, capture, compare, normal
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

import narrowbit as nb

RECIPES = ("exact", "int8", "fp8", "mxfp8")
# Batch, heads, tokens, dim.
FLUX = (1, 24, 4608, 128)
SD3 = (2, 38, 4429, 64)

attend = partial(nb.attention, backend="cuda")


def contest(shape: tuple[int, ...], *functions: Callable[..., object]) -> Contest:
    """Each function on the same Q, K and V."""
    inputs = [normal(*shape) for _ in range(3)]
    calls: list[Call] = [partial(function, *inputs) for function in functions]
    return calls, 3 * inputs[0].nbytes


def copying(size: int) -> Contest:
    """A device copy that reads and writes `size` bytes."""
    source = normal(size // 2)
    return [partial(torch.empty_like(source).copy_, source)], size


def errors() -> None:
    """Relative L2 error in percent against float64, on 4096 queries and keys of dim 128."""
    torch.manual_seed(0)
    plain = torch.randn(3, 1, 8, 4096, 128, device="cuda")
    outliers = torch.where(torch.rand_like(plain) < 1e-3, 10 * plain, plain)
    outliers[1] += 4 * torch.randn(8, 1, 128, device="cuda")
    wide = plain.clone()
    wide[0, ..., ::32] /= 30
    wide[1, ..., ::32] *= 30
    wide_queries = wide[[1, 0, 2]]
    cases = {"Normal": plain, "Outliers": outliers, "Wide channels of K": wide, "Of Q": wide_queries}
    ways = [scaled_dot_product_attention, *(partial(attend, recipe=recipe) for recipe in RECIPES)]
    print("| Inputs | PyTorch |", *(f"{recipe} |" for recipe in RECIPES), "\n|---|" + "---|" * len(ways))
    for name, data in cases.items():
        inputs = data.bfloat16()
        right = scaled_dot_product_attention(*inputs.double())
        print(f"| {name} |", *(f"{100 * (way(*inputs) - right).norm() / right.norm():.2f} |" for way in ways))


def padding() -> None:
    """Masks that hide the padding of two prompts among the keys, beside no mask."""
    names = "No mask", "Boolean", "-inf", "Least float", "Queries by keys"
    print("| Shape | Recipe |", *(f"{name}, us |" for name in names), "\n|---|---|" + "---|" * len(names))
    for shape in ((2, 24, 4352, 128), (2, 24, 9472, 128), (2, 24, 17776, 64)):
        seen = torch.ones(2, 1, 1, shape[2], dtype=torch.bool, device="cuda")
        seen[0, ..., 77:256] = seen[1, ..., 200:256] = False
        lows = -torch.inf, torch.finfo(torch.bfloat16).min
        masks = seen, *(torch.where(seen, 0, low).bfloat16() for low in lows), seen & seen.mT
        for plain, recipe in (("exact", "exact"), ("int8", "auto")):
            ways = [partial(attend, attn_mask=mask, recipe=recipe) for mask in masks]
            times = compare(partial(contest, shape, partial(attend, recipe=plain), *ways))
            print(f"| {shape} | {recipe}, beside {plain} |", *(f"{time:.0f} |" for time in times))


def packed() -> None:
    """64 texts of 32 to 2048 tokens, causal, beside PyTorch's `varlen_attn`, which takes no grouped heads."""
    torch.manual_seed(0)
    bounds = torch.nn.functional.pad(torch.randint(32, 2049, (64,)).cumsum(0), (1, 0)).int().cuda()
    tokens, sizes = int(bounds[-1]), (bounds, bounds, 2048, 2048)

    def both() -> Contest:
        query, key, value = normal(tokens, 32, 128), normal(tokens, 8, 128), normal(tokens, 8, 128)
        repeated = [each.repeat_interleave(4, 1) for each in (key, value)]
        calls: list[Call] = [
            partial(varlen_attn, query, *repeated, *sizes, window_size=(-1, 0)),
            partial(nb.attention_varlen, query, key, value, *sizes, is_causal=True),
        ]
        return calls, query.nbytes + 2 * key.nbytes

    print("| PyTorch, us | narrowbit |\n|---|---|\n|", *(f"{time:.0f} |" for time in compare(both)))


def batches() -> None:
    """TFLOP/s on the FLUX.1 shape. The batches take turns, since the card's clock drifts."""
    sizes = (1, 2, 4, 8, 16)
    _, heads, tokens, dim = FLUX
    flops = 4 * max(sizes) * heads * tokens * tokens * dim

    def in_parts(size: int, recipe: str, *inputs: torch.Tensor) -> None:
        for part in zip(*(tensor.split(size) for tensor in inputs), strict=True):
            attend(*part, recipe=recipe)

    print("| Recipe |", *(f"Batch {size} |" for size in sizes), "\n|---|" + "---|" * len(sizes))
    for recipe in RECIPES[:2]:
        ways = [partial(in_parts, size, recipe) for size in sizes]
        times = compare(partial(contest, (max(sizes), heads, tokens, dim), *ways))
        print(f"| {recipe} |", *(f"{flops / time / 1e6:.0f} |" for time in times))


def passes() -> None:
    """An `int8` call's sample and pack of K and V, by the profiler, beside a copy of as many bytes."""
    print("| Shape | Passes, us | Copy | Ratio |\n|---|---|---|---|")
    for shape in (FLUX, (1, 40, 75600, 128)):
        inputs = normal(*shape), normal(*shape), normal(*shape)
        query = inputs[0][:, :, :1024]
        half = 3 * inputs[1].nbytes // 2
        (copy,) = compare(partial(copying, half))
        sets = [inputs[1:], *([each.clone() for each in inputs[1:]] for _ in range(int(COLD_BYTES // half)))]
        graph = capture([partial(attend, query, *each, recipe="int8") for each in sets], 2 * ROUNDS)
        with torch.profiler.profile() as profile:
            graph.replay()
            torch.cuda.synchronize()
        kernels = [event for event in profile.events() if "nb::" in event.name]
        kernels.sort(key=lambda event: event.time_range.end)
        # A kernel may start early and wait, so the passes begin when the call before has ended.
        time = statistics.median(
            pack.time_range.end - before.time_range.end
            for before, pack in zip(kernels, kernels[2:], strict=False)
            if "pack_kernel" in pack.name
        )
        print(f"| {shape} | {time:.1f} | {copy:.1f} | {copy / time:.2f} |")


def any_card() -> None:
    """The mma.sync kernels, which only `narrowbit bench` can choose on Hopper, beside FlashAttention-2."""
    print("| Shape | FlashAttention-2, us | exact | int8 |\n|---|---|---|---|")
    for shape in (FLUX, SD3):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            times = compare(partial(contest, shape, scaled_dot_product_attention))
        batch, heads, tokens, dim = shape
        problem = f"attention {batch=} {heads=} queries={tokens} keys={tokens} {dim=} recipe=exact,int8"
        command = ["narrowbit", "bench", problem, "--kernel", "sm80_*", "--no-references", "--json"]
        results = json.loads(subprocess.check_output(command))["results"]
        times += [result["timings"][0]["seconds"] * 1e6 for result in results]
        print(f"| {shape} |", *(f"{time:.0f} |" for time in times))


def main() -> None:
    """Prints a Markdown table for each measurement."""
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for measure in (errors, padding, packed, batches, passes, any_card):
        print(f"\n{measure.__doc__}\n")
        measure()


if __name__ == "__main__":
    main()
