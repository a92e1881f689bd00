"""Whole models on a GPU: eager bf16, compiled bf16, compiled FP8 and narrowbit, side by side.

"fp8" is row-wise `torch._scaled_mm` under `torch.compile`, which is what torchao runs, on the layers that
narrowbit converts. Each compiled contender has a process of its own, so that all compile at once. They then
have the GPU in turn, Inductor's tuning included, and each time is the median over interleaved rounds.

    python benchmarks/models.py
    python benchmarks/models.py flux llama --contenders fp8 narrowbit-compiled --profile
    python benchmarks/models.py generate --contenders eager narrowbit:int4_group
"""

import argparse
import functools
import multiprocessing
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
import torch._inductor.compile_fx
from tabulate import tabulate
from torch import Tensor, nn
from workloads import WORKLOADS, build

import narrowbit as nb
import narrowbit.compile

ROUNDS = 7
CALLS = 3
E4M3_MAX = 448
PROFILED_KERNELS = 16

CONTENDERS = ("eager", "compiled", "fp8", "narrowbit", "narrowbit-compiled")
DEFAULT_CONTENDERS = {"generate": ("eager", "narrowbit", "narrowbit:int4_group"), "wan4": ("narrowbit",)}


def to_fp8_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and scales, in PyTorch's own operations."""
    scales = matrix.abs().amax(-1, keepdim=True).float().clamp_min(1e-12) / E4M3_MAX
    return (matrix / scales).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn), scales


class ScaledMatmul(nn.Module):
    """A linear layer on `torch._scaled_mm`."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.codes, self.scales = map(nn.Buffer, to_fp8_rows(layer.weight))
        self.bias = layer.bias

    def forward(self, input: Tensor) -> Tensor:
        """Quantizes the input's rows, and multiplies."""
        codes, scales = to_fp8_rows(input.flatten(0, -2))
        out = torch._scaled_mm(
            codes, self.codes.T, scales, self.scales.T, self.bias, out_dtype=input.dtype, use_fast_accum=True
        )
        return out.unflatten(0, input.shape[:-1])


def is_compiled(label: str) -> bool:
    """Whether a contender goes through `torch.compile`."""
    return label.partition(":")[0] not in ("eager", "narrowbit")


class Contender:
    """One version of a model, which has run once."""

    def __init__(self, workload: str, label: str, once_compiled: Callable[[], object] = bool) -> None:
        """`label` may end in a weight format, after a colon."""
        name, _, weight_format = label.partition(":")
        model, prepare = build(workload)
        if name == "fp8":
            for entry in nb.optimize(model, attention=None, dry_run=True).converted:
                model.set_submodule(entry.name, ScaledMatmul(model.get_submodule(entry.name)))
        elif name.startswith("narrowbit"):
            nb.optimize(model, weight_format=weight_format or "auto", strict=True)
        torch.cuda.empty_cache()

        def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
            ours = name.startswith("narrowbit")
            compiled = (narrowbit.compile.backend if ours else torch._inductor.compile_fx.compile_fx)(
                graph, inputs
            )
            once_compiled()
            return compiled

        call: Any = model
        if is_compiled(label):
            call = torch.compile(model, backend=backend, dynamic=False, fullgraph=True)
        with nb.trace() as calls:
            self._step = prepare(model, call)
            self._output = self._step().float().cpu().numpy()
        self._kernels = Counter(f"{call.op} {call.backend}/{call.kernel}" for call in calls)

    def first_run(self) -> tuple[np.ndarray[Any, Any], str]:
        """The output, and the calls of narrowbit."""
        return self._output, "\n".join(f"{count} x {kernel}" for kernel, count in self._kernels.items())

    def milliseconds(self) -> float:
        """The mean time of a few steps in a row."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        self._step()
        start.record()
        for _ in range(CALLS):
            self._step()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / CALLS

    def profile(self) -> str:
        """A table of the kernels that take the most time in one step."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._step()
            torch.cuda.synchronize()
        events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
        rows = [[event.device_time_total, event.count, event.key[:150]] for event in events]
        total = [sum(row[0] for row in rows), None, "all"]
        return tabulate([total, *rows[:PROFILED_KERNELS]], ["us", "Count", "Kernel"], floatfmt=".0f")


class Remote:
    """A `Contender` in another process."""

    def __init__(self, workload: str, label: str) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        self._process = context.Process(target=self._serve, args=(theirs, workload, label), daemon=True)
        self._process.start()
        theirs.close()

    @staticmethod
    def _serve(pipe: Connection, workload: str, label: str) -> None:
        @functools.cache
        def wait_for_turn() -> None:
            pipe.send(None)
            pipe.poll(None)

        torch.set_grad_enabled(False)
        torch.set_num_threads(1)
        torch._inductor.config.compile_threads = 1
        contender = Contender(workload, label, wait_for_turn)
        wait_for_turn()
        while True:
            pipe.send(getattr(contender, pipe.recv())())

    def wait_until_compiled(self) -> None:
        """Call it once, before any of the contender's methods."""
        self._pipe.recv()

    def __getattr__(self, method: str) -> Callable[[], Any]:
        self._pipe.send(method)
        return self._pipe.recv

    def stop(self) -> None:
        """Frees its memory."""
        self._process.kill()


def compare(workload: str, labels: Sequence[str], remotes: dict[str, Remote], profile: bool) -> None:
    """Prints one model's table. Speed and error are against the first contender."""
    contenders: dict[str, Any] = {label: remotes.get(label) or Contender(workload, label) for label in labels}
    runs = [contender.first_run() for contender in contenders.values()]
    rounds = [[contender.milliseconds() for contender in contenders.values()] for _ in range(ROUNDS)]
    times = [statistics.median(each) for each in zip(*rounds, strict=True)]
    first = runs[0][0]
    rows = [
        [label, time, times[0] / time, np.linalg.norm(output - first) / np.linalg.norm(first), kernels]
        for label, time, (output, kernels) in zip(labels, times, runs, strict=True)
    ]
    print(f"\n{WORKLOADS[workload].__doc__}")
    print(tabulate(rows, ["", "ms", "Speed", "Error", "Calls"], floatfmt=("", ".2f", ".2f", ".2%")))
    for label, contender in contenders.items() if profile else ():
        print(f"\n{label}\n{contender.profile()}")
    for remote in remotes.values():
        remote.stop()


def compile_all(plan: dict[str, Sequence[str]], profile: bool) -> dict[str, dict[str, Remote]]:
    """The compiled contenders, ready to run. With `profile`, which can slow its process, the others too."""
    remotes = {
        workload: {label: Remote(workload, label) for label in labels if profile or is_compiled(label)}
        for workload, labels in plan.items()
    }
    for group in remotes.values():
        for remote in group.values():
            remote.wait_until_compiled()
    return remotes


def main() -> None:
    """Compares the contenders on each model that was named, or on all."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", help=f"{', '.join(CONTENDERS)}; ours may end in :FORMAT")
    parser.add_argument("--profile", action="store_true", help="list each contender's slowest kernels")
    arguments = parser.parse_args()
    names = [label.partition(":")[0] for label in arguments.contenders or ()]
    for unknown in sorted({*arguments.models} - {*WORKLOADS} | {*names} - {*CONTENDERS}):
        parser.error(f"{unknown} is neither a model nor a contender")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device")

    plan = {
        name: arguments.contenders or DEFAULT_CONTENDERS.get(name, CONTENDERS)
        for name in arguments.models or WORKLOADS
    }
    torch.set_grad_enabled(False)
    remotes = compile_all(plan, arguments.profile)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, narrowbit {nb.__version__}")
    for name, labels in plan.items():
        compare(name, labels, remotes[name], arguments.profile)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
