"""Times the cudnn and cublaslt back ends beside the same libraries called through PyTorch."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from timing import Contest, compare, normal
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import narrowbit as nb
from narrowbit.ops import operators

# Batch, heads, key heads, queries, keys, dim, causal.
ATTENTION = {
    "FLUX.1": (1, 24, 24, 4608, 4608, 128, False),
    "SD3.5 large": (2, 38, 38, 4429, 4429, 64, False),
    "Llama prefill": (1, 32, 8, 8192, 8192, 128, True),
    "Wan cross": (1, 12, 12, 32760, 512, 128, False),
    "ViT-B": (64, 12, 12, 197, 197, 64, False),
    "Llama decode": (16, 32, 8, 1, 8192, 128, False),
}
PRODUCTS = [(512, 1024, 19712), (4608, 3072, 3072), (8192, 8192, 8192), (16, 1280, 8192), (128, 28672, 4096)]
# The input's format, the weight's, and the accumulation.
MODES = [
    ("fp8_tensor", "fp8_tensor", "fast"),
    ("fp8_tensor", "fp8_tensor", "precise"),
    ("fp8_row", "fp8_row", "fast"),
    ("fp8_row", "fp8_row", "precise"),
    ("fp8_group", "fp8_block", "precise"),
]


def attention_pair(
    batch: int, heads: int, kv_heads: int, queries: int, keys: int, dim: int, causal: bool
) -> Contest:
    """Both ways to one cuDNN attention."""
    tensors = (
        normal(batch, heads, queries, dim),
        normal(batch, kv_heads, keys, dim),
        normal(batch, kv_heads, keys, dim),
    )
    gqa = heads != kv_heads

    def theirs() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(*tensors, is_causal=causal, enable_gqa=gqa)

    def ours() -> Tensor:
        return nb.attention(*tensors, is_causal=causal, enable_gqa=gqa, backend="cudnn")

    return (ours, theirs), sum(tensor.nbytes for tensor in tensors)


def bf16_pair(m: int, n: int, k: int) -> Contest:
    """Both ways to one bf16 product. `nb.linear` takes no float weight, but the library under it does."""
    x, w = normal(m, k), normal(n, k)
    operands = x, None, None, 128, w, None, "plain", None, 128, n, k, *[None] * 6, "precise", "cublaslt"
    return (lambda: operators.linear(*operands, x.dtype), lambda: F.linear(x, w)), x.nbytes + w.nbytes


def linear_pair(m: int, n: int, k: int, input_format: str, weight_format: str, accumulate: str) -> Contest:
    """Both ways to one FP8 product, from the same tensors. cuBLASLt wants group scales transposed."""
    x, w = nb.quantize(normal(m, k), input_format), nb.quantize(normal(n, k), weight_format)

    def theirs() -> Tensor:
        fast = accumulate == "fast"
        x_scales = x.scales.T.contiguous().T if input_format == "fp8_group" else x.scales
        return torch._scaled_mm(
            x.data, w.data.T, x_scales, w.scales.T, out_dtype=torch.bfloat16, use_fast_accum=fast
        )

    return (lambda: nb.linear(x, w, accumulate=accumulate, backend="cublaslt"), theirs), x.nbytes + w.nbytes


def cases() -> Iterator[tuple[str, Callable[[], Contest]]]:
    """Each comparison's name, and what makes one set of its inputs."""
    for name, shape in ATTENTION.items():
        yield name, functools.partial(attention_pair, *shape)
    for sizes in PRODUCTS:
        yield f"bf16 {sizes}", functools.partial(bf16_pair, *sizes)
    for mode in MODES:
        for sizes in PRODUCTS:
            yield f"{mode[0]} {mode[2]} {sizes}", functools.partial(linear_pair, *sizes, *mode)


def main() -> None:
    """Prints a Markdown table."""
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Case | narrowbit, us | PyTorch, us | Time ratio |\n|---|---|---|---|")
    for name, make in cases():
        ours, theirs = compare(make)
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
