"""What narrowbit costs beside its kernels' time: first calls, host time and memory."""

import statistics
import timeit

import torch
import torch.nn.functional as F
from timing import ROUNDS, Call, normal

import narrowbit as nb

FORMATS = ("fp8_row", "fp8_block", "mxfp8", "mxfp4", "int8_row", "int8_group", "int4_row", "int4_group")
CALLS = 500  # fewer than the driver queues, so that none waits for the GPU


def seconds(call: Call | str, count: int = 1, names: dict[str, object] | None = None) -> float:
    """The host's time for each of `count` calls. A statement is timed with no wrapper around it."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return timeit.timeit(call, number=count, globals=names) / count


def first_calls() -> None:
    """Must come before any other call of narrowbit."""
    weight, heads = normal(4096, 4096), normal(1, 8, 1024, 128)
    linear = seconds(lambda: nb.linear(weight, nb.quantize(weight, "fp8_row"), input_format="fp8_row"))
    attention = seconds(lambda: nb.attention(heads, heads, heads))
    print(f"First quantize and linear: {linear:.3f} s; then the first attention: {attention:.3f} s")


def host_time(like: torch.Tensor, width: int, format: str, cases: list[tuple[int, str | None]]) -> None:
    """An eager call's, beside F.linear's. Each case is a number of rows and an input format."""
    weight, bias = like.new_empty(width, width).normal_(), like.new_empty(width).normal_()
    packed = nb.pack(nb.quantize(weight, format))
    for rows, input_format in cases:
        input = like.new_empty(rows, width).normal_()
        names = {"nb": nb, "F": F, "input": input, "weight": weight, "packed": packed, "bias": bias}
        calls = f"nb.linear(input, packed, bias, {input_format=})", "F.linear(input, weight, bias)"
        rounds = [[seconds(call, CALLS, names) * 1e6 for call in calls] for _ in range(15 * ROUNDS)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        case = f"{like.device.type}, {rows} x {width} x {width}, {input_format or 'float'} inputs"
        print(f"Host time on {case}: {ours:.1f} us, {ours / theirs:.2f} of F.linear's")


def packed_bytes(device: str) -> None:
    """The most that a packed weight takes, over the bytes of its format."""
    shapes = (4096, 4096), (2304, 768), (2736, 2880)
    plain = [nb.quantize(torch.randn(shape, device=device), name) for shape in shapes for name in FORMATS]
    worst = max(nb.pack(weight).nbytes / weight.nbytes for weight in plain)
    print(f"Packed weights on {device}: at most {worst:.3f} of their format's bytes")


def attention_memory() -> None:
    """The peak beyond Q, K, V and the output, as a share of Q, K and V."""
    for recipe in ("exact", "int8", "fp8", "mxfp8"):
        shares = []
        for tokens in (4096, 32768, 131072):
            tensors = [normal(1, 4, tokens, 128) for _ in range(3)]
            torch.cuda.reset_peak_memory_stats()
            out = nb.attention(*tensors, recipe=recipe)
            extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            shares.append(f"{extra / (3 * out.nbytes):.2f} at {tokens}")
            del out
        print(f"Workspace of {recipe} attention: {', '.join(shares)} tokens")


if __name__ == "__main__":
    if torch.cuda.is_available():
        print(torch.cuda.get_device_name())
        first_calls()
        host_time(normal(1), 1024, "fp8_row", [(1, None), (256, None), (256, "fp8_row")])
        packed_bytes("cuda")
        attention_memory()
    # So small that the arithmetic is next to nothing.
    for width in (16, 64):
        host_time(torch.empty(1), width, "int8_row", [(1, None), (1, "int8_group")])
    packed_bytes("cpu")
