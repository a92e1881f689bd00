"""Fixtures that run a test on each back end, and the skips that CI expects."""

import functools
import gc
import logging
import os
import re
from dataclasses import dataclass

import pytest
import torch
import torch._inductor.config

import narrowbit as nb

# Tracing makes so many objects that collecting them as often as Python does would take a quarter of its time.
gc.set_threshold(100_000)

# In CI, a skip for any other reason is a failure.
EXPECTED_SKIPS = re.compile(
    "needs a CUDA device|needs two GPUs|other cards may run another kernel"
    "|Vulkan has only the exact recipe|only exact and int8 promise this|int8_group inputs are for the CPU"
    "|a software device compiles each shader slowly|tracing takes long"
    "|this version of \\w+ lacks"
)


def _fail_if_unexpectedly_skipped(report):
    if os.environ.get("CI") and report.skipped and not EXPECTED_SKIPS.search(str(report.longrepr)):
        report.outcome, report.longrepr = "failed", f"an unexpected skip: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_unexpectedly_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_unexpectedly_skipped((yield))


@functools.cache
def absence(backend):
    """Why a back end cannot run here, or None. Any refusal but that of a whole back end is raised."""
    if backend == "cuda" and not torch.cuda.is_available():
        return "needs a CUDA device"
    try:
        weight = nb.pack(nb.quantize(torch.ones(16, 32), "int8_row"), backend)
        nb.linear(torch.ones(1, 32, dtype=torch.float16, device=weight.device), weight, backend=backend)
    except nb.UnsupportedError as error:
        if "back end is unavailable" not in str(error):
            raise
        return str(error)
    return None


@dataclass(frozen=True)
class Target:
    """A back end, with the device and the float type that its tests use."""

    backend: str
    device: str
    dtype: torch.dtype

    def put(self, tensor):
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)

    def normal(self, *shape):
        return self.put(torch.randn(shape))

    def weight(self, values, format, **options):
        return nb.pack(nb.quantize(values, format, **options), self.backend)

    def linear(self, *args, **options):
        return nb.linear(*args, backend=self.backend, **options)

    def attention(self, *args, **options):
        return nb.attention(*args, backend=self.backend, **options)

    @property
    def tolerance(self):
        """The relative L2 error allowed to a kernel in this type."""
        return 1e-5 if self.dtype == torch.float32 else 5e-3


TARGETS = {
    "cpu": Target("cpu", "cpu", torch.float32),
    "cuda": Target("cuda", "cuda", torch.bfloat16),
    "vulkan": Target("vulkan", "cpu", torch.float16),
}


def _available(name):
    if reason := absence(name):
        pytest.skip(reason)
    return TARGETS[name]


@pytest.fixture(params=TARGETS)
def target(request):
    return _available(request.param)


@pytest.fixture(params=["cpu", "cuda"])
def native(request):
    """The back ends of PyTorch's own devices."""
    return _available(request.param)


@pytest.fixture
def cuda():
    return _available("cuda")


@pytest.fixture
def vulkan():
    return _available("vulkan")


@pytest.fixture(params=["dynamo", "export"])
def check(request):
    """Lowers a function through one front end, and compares its result with the function's own."""
    from lowering import lowered_and_equal

    return functools.partial(lowered_and_equal, request.param)


@pytest.fixture(autouse=True)
def _compile_quickly(monkeypatch):
    # pytest's handlers would have Dynamo describe all that it does, which takes as long again.
    # It gives them to each logger that does not propagate.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "propagate", True)
    # Trying the CPU's vector instructions and precompiling their headers would take Inductor 20 s.
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}):
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
