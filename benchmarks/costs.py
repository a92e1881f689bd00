"""What narrowbit costs beside its kernels' time: first calls, host time and memory. Needs a CUDA GPU."""

import functools
import statistics
import time

import torch
import torch.nn.functional as F
from timing import ROUNDS, Call, normal

import narrowbit as nb

CALLS = 500  # fewer than the driver queues, so that none waits for the GPU


def seconds(call: Call, count: int = 1) -> float:
    """The host's time for each of `count` calls."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def first_calls() -> None:
    """Must come before any other call of narrowbit."""
    weight, heads = normal(4096, 4096), normal(1, 8, 1024, 128)
    linear = seconds(lambda: nb.linear(weight, nb.quantize(weight, "fp8_row"), input_format="fp8_row"))
    attention = seconds(lambda: nb.attention(heads, heads, heads))
    print(f"First quantize and linear: {linear:.3f} s; then the first attention: {attention:.3f} s")


def host_time() -> None:
    """An eager call's, beside F.linear's."""
    weight, bias = normal(1024, 1024), normal(1024)
    packed = nb.pack(nb.quantize(weight, "fp8_row"))
    for rows, input_format in ((1, None), (256, None), (256, "fp8_row")):
        input = normal(rows, 1024)
        calls = (
            functools.partial(nb.linear, input, packed, bias, input_format=input_format),
            functools.partial(F.linear, input, weight, bias),
        )
        rounds = [[seconds(call, CALLS) * 1e6 for call in calls] for _ in range(ROUNDS)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"Host time, M = {rows}, {input_format or 'bf16'}: {ours:.1f} us, {ours / theirs:.2f}x F.linear"
        )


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
    print(torch.cuda.get_device_name())
    first_calls()
    host_time()
    attention_memory()
