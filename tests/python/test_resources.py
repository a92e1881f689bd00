"""Memory over a long run, and running out of it."""

import gc
import subprocess
import sys
import tracemalloc

import torch

import narrowbit as nb


def test_a_hundred_thousand_mixed_calls_leak_nothing(native):
    """The binding's references and copies. tests/api counts the library's own allocations."""
    weight, bias = native.weight(torch.randn(16, 32), "int8_row"), native.normal(16)
    strided = native.normal(1, 2, 32, 4).mT  # copied on every call

    def five_calls():
        nb.linear(strided, weight, bias)
        nb.quantize(strided, "mxfp4")
        out, lse = nb.attention(strided, strided, strided, return_lse=True)
        nb.merge_attention([out, out], [lse, lse])
        try:  # noqa: SIM105
            nb.linear(strided, weight, epilogue="none such")
        except ValueError:
            pass

    def held():
        gc.collect()
        references = [sys.getrefcount(each) for each in (weight.data, weight.scales, bias, strided)]
        return references, torch.cuda.memory_allocated() if native.device == "cuda" else 0

    five_calls()
    before = held()
    tracemalloc.start()
    try:
        for _ in range(20_000):
            five_calls()
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 20_000  # under a byte for each round
    finally:
        tracemalloc.stop()
    assert held() == before


def test_a_workspace_that_does_not_fit_is_an_error_that_leaves_the_library_usable():
    script = """if True:
        import resource, pathlib, torch, narrowbit as nb
        torch.set_num_threads(1)
        weight, rows = nb.quantize(torch.ones(1, 4096), "fp8_tensor"), torch.empty(1 << 18, 4096)
        pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (1 << 28), -1))
        try:
            nb.linear(rows, weight, input_format="fp8_tensor")
        except torch.OutOfMemoryError:
            print(nb.linear(torch.ones(4096), weight, input_format="fp8_tensor").round().item())
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "4096.0\n"


def test_a_full_gpu_is_an_error_that_leaves_the_library_usable(cuda):
    """In a new process, since the workspace may fit in a block that earlier tests left partly free."""
    script = """if True:
        import torch, narrowbit as nb
        tensors = [torch.randn(1, 8, tokens, 128).bfloat16().cuda() for tokens in (256, 1 << 17, 1 << 17)]
        expected = nb.attention(*tensors, recipe="int8")
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (32 << 20)) / total)
        try:
            nb.attention(*tensors, recipe="int8")
        except torch.OutOfMemoryError:
            torch.cuda.set_per_process_memory_fraction(1.0)
            print(torch.equal(nb.attention(*tensors, recipe="int8"), expected))
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"
