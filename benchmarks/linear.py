"""Times the CUDA linear kernels beside PyTorch's fastest way to the same product.

FP8 products are set against `torch._scaled_mm`, in the faster of its row-wise and tensor-wise modes where
accumulation is fast. Every other pair is set against a bf16 product. Inputs are already quantized.
"""

import argparse
import fnmatch
import statistics
from functools import partial

import torch
from timing import Call, Contest, compare, normal
from torch.nn import functional

import narrowbit as nb

# M, N, K.
GROUPS = {
    "long-k": [(512, 1024, 19712), (512, 1024, 171712)],
    "large": [
        (4608, 3072, 3072),
        (4608, 12288, 3072),
        (4608, 3072, 15360),
        (32760, 8960, 1536),
        (12608, 2304, 768),
        (8192, 8192, 8192),
        (4096, 1280, 8192),
        (4096, 28672, 4096),
    ],
    "narrow": [(m, 1280, 8192) for m in (1, 16, 128)],
    "wide": [(1, 28672, 4096), (16, 28672, 4096), (128, 28672, 4096), (16, 4096, 14336)],
    "middle": [(m, 28672, 4096) for m in (17, 32, 64, 256, 512)],
}
# The input's format, the weight's, and the accumulation.
MODES: dict[str, tuple[str | None, str, str]] = {
    "fp8-fast": ("fp8_row", "fp8_row", "fast"),
    "fp8-precise": ("fp8_row", "fp8_row", "precise"),
    "fp8-block": ("fp8_group", "fp8_block", "precise"),
    "mxfp4": ("mxfp4", "mxfp4", "fast"),
    "mxfp8": ("mxfp8", "mxfp8", "fast"),
    "int8": ("int8_row", "int8_row", "precise"),
    "weight-mxfp4": (None, "mxfp4", "precise"),
    "weight-int4": (None, "int4_group", "precise"),
    "weight-int8": (None, "int8_row", "precise"),
    "weight-fp8": (None, "fp8_row", "precise"),
}


def scaled_products(x: nb.QuantizedTensor, w: nb.QuantizedTensor, fast: bool) -> list[Call]:
    """PyTorch's ways to an FP8 product. Block scales are given already in the order that it wants."""
    product = partial(torch._scaled_mm, x.data, w.data.T, out_dtype=torch.bfloat16, use_fast_accum=fast)
    calls: list[Call] = [partial(product, x.scales.T.contiguous().T, w.scales.T)]
    if fast:
        one = torch.ones((), device="cuda")
        calls.append(partial(product, one, one))
    return calls


def contest(m: int, n: int, k: int, input_format: str | None, weight_format: str, accumulate: str) -> Contest:
    """Our call, then PyTorch's."""
    floats = normal(m, k), normal(n, k)
    x = nb.quantize(floats[0], input_format) if input_format else floats[0]
    w = nb.quantize(floats[1], weight_format)
    ours = partial(nb.linear, x, w, accumulate=accumulate, backend="cuda")
    if isinstance(x, nb.QuantizedTensor) and x.format.startswith("fp8"):
        return [ours, *scaled_products(x, w, accumulate == "fast")], x.nbytes + w.nbytes
    return [ours, partial(functional.linear, *floats)], x.nbytes + w.nbytes


def main() -> None:
    """Prints a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        default=["*"],
        help=f"globs over MODE-GROUP, with modes {', '.join(MODES)} and groups {', '.join(GROUPS)}",
    )
    suites = {f"{mode}-{group}": (MODES[mode], GROUPS[group]) for mode in MODES for group in GROUPS}
    chosen = []
    for pattern in parser.parse_args().suites:
        chosen += fnmatch.filter(suites, pattern) or parser.error(f"no suite matches {pattern!r}")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Suite | M, N, K | narrowbit, us | PyTorch, us | Speed ratio |\n|---|---|---|---|---|")
    for suite in chosen:
        mode, shapes = suites[suite]
        ratios = []
        for m, n, k in shapes:
            if mode[0] == "fp8_group" and (m % 4 or k % 128):  # PyTorch refuses these
                continue
            ours, *theirs = compare(partial(contest, m, n, k, *mode))
            ratios.append(min(theirs) / ours)
            print(f"| {suite} | {m}, {n}, {k} | {ours:.1f} | {min(theirs):.1f} | {ratios[-1]:.2f} |")
        print(f"| {suite} | geometric mean | | | {statistics.geometric_mean(ratios):.2f} |", flush=True)


if __name__ == "__main__":
    main()
