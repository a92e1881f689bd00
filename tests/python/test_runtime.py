"""Traces, threads, streams, graphs and tracing compilers."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from measures import FORMATS
from torch._dynamo.testing import CompileCounterWithBackend

import narrowbit as nb


def block(target, width=128):
    """A function that uses every operation."""
    weight = target.weight(torch.randn(width, width) / 8, "fp8_row")

    def run(input):
        heads = nb.linear(nb.quantize(input, "fp8_row"), weight, out_dtype=input.dtype).unflatten(
            -1, (-1, 64)
        )
        out, lse = nb.attention(*[heads.transpose(1, 2)] * 3, is_causal=True, return_lse=True)
        out = nb.merge_attention([out, out], [lse, lse])[0].transpose(1, 2).flatten(2)
        return nb.linear(out, weight, input_format="fp8_row", epilogue="gelu", residual=input)

    return run


OPS = ["quantize", "linear", "attention", "merge", "linear"]


def test_trace(native):
    run, input = block(native), native.normal(2, 9, 128)
    with nb.trace() as outer:
        run(input)
        with nb.trace() as inner:
            run(input)
    run(input)
    assert [call.op for call in inner] == OPS
    assert outer == inner * 2
    assert all(
        call.backend == native.backend and call.kernel and call.config and call.source for call in inner
    )


def test_one_graph_serves_every_size(native):
    run, counter = block(native), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(run, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (5, 17, 40):
        input = native.normal(3, tokens, 128)
        with nb.trace() as calls:
            out = compiled(input)
        assert [call.op for call in calls] == OPS
        assert torch.equal(out, run(input))
    assert counter.frame_count == 1


def test_compiled_backward_raises_only_when_it_runs(native):
    weight = native.weight(torch.randn(32, 32), "int8_row")
    out = torch.compile(lambda x: nb.linear(x, weight), backend="aot_eager")(
        native.normal(3, 32).requires_grad_()
    )
    with pytest.raises(RuntimeError, match="inference"):
        out.sum().backward()


@pytest.mark.parametrize("format", FORMATS)
def test_meta_tensors_have_the_real_shapes(format):
    real, meta = (nb.quantize(torch.ones(3, 50, 161, device=device), format) for device in ("cpu", "meta"))
    assert (meta.data.shape, meta.scales.shape) == (real.data.shape, real.scales.shape)


def test_two_threads_on_their_own_streams(native):
    jobs = [
        (block(native, width), native.normal(1, tokens, width)) for width, tokens in ((128, 7), (192, 70))
    ]
    expected = [run(input).cpu() for run, input in jobs]

    def repeat(job):
        with torch.cuda.Stream() if native.device == "cuda" else nullcontext():
            return [out.cpu() for out in [job[0](job[1]) for _ in range(100)]]

    with ThreadPoolExecutor(2) as pool:
        for outs, out in zip(pool.map(repeat, jobs), expected, strict=True):
            assert all(torch.equal(again, out) for again in outs)


def test_nothing_is_left_of_a_call_on_nan(native):
    run, input = block(native), native.normal(2, 70, 128)
    expected = run(input)
    run(torch.full_like(input, math.nan))
    torch.full((1 << 20,), 255, dtype=torch.uint8, device=native.device)  # freed, for the next workspace
    assert torch.equal(run(input), expected)


def test_capturing_a_new_shape(cuda):
    run, input, graph = block(cuda, 320), cuda.normal(3, 211, 320), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run(input)
    input.normal_()
    graph.replay()
    assert torch.equal(out, run(input))


def test_another_gpu_than_the_current_one(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    input, weight = cuda.normal(40, 128), cuda.weight(torch.randn(64, 128), "int8_row")
    assert torch.equal(nb.linear(input.to(1), weight.to(1)).cpu(), nb.linear(input, weight).cpu())
    assert torch.cuda.current_device() == 0


def test_a_split_product_beside_other_work(cuda):
    input, weight = cuda.normal(16, 16384), cuda.weight(torch.randn(256, 16384), "fp8_row")
    expected, busy = nb.linear(input, weight, input_format="fp8_row").cpu(), cuda.normal(4096, 4096)
    with torch.cuda.Stream():
        torch.cuda._sleep(10**7)
        busy @ busy
    assert torch.equal(nb.linear(input, weight, input_format="fp8_row").cpu(), expected)


def test_a_forked_child_and_a_clean_exit(target):
    script = f"""
import os, torch, narrowbit as nb
input, plain = torch.ones(512, 512), nb.quantize(torch.ones(512, 512), "int8_row")
first = nb.linear(input, plain)[0, 0].item()
if os.fork() == 0:
    os._exit(nb.linear(input, plain)[0, 0].item() != first)
assert os.wait()[1] == 0
alive = nb.pack(plain, {target.backend!r})
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize("format", ["int8_row+h128", "uint4_group:64+bf16+h128"])
@pytest.mark.parametrize("tokens", [1, 16, 64])
def test_a_graph_reads_early_only_the_weights_that_it_does_not_write(cuda, format, tokens):
    """A product may start on its weights while the kernel before it still runs."""
    input, floats = cuda.normal(tokens, 2048), cuda.normal(4096, 2048)
    weight = nb.quantize(cuda.normal(2048, 2048) / 45, format)

    def run():
        hidden = nb.linear(nb.linear(input, weight), weight)
        codes = torch.ops.narrowbit.transform(floats, "int8_row+h128", 128, "silu", *[None] * 8)
        made = nb.QuantizedTensor(*codes[:2], "int8_row+h128", floats.shape)
        return nb.linear(hidden, made), nb.linear(hidden, nb.quantize(floats, format))

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = run()
    for _ in range(3):
        input.normal_(), floats.normal_()
        graph.replay()
        assert all(map(torch.equal, outputs, run()))
