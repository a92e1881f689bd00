"""Whole models on a GPU: eager bf16, compiled bf16, compiled FP8 and narrowbit, side by side.

"narrowbit" is `nb.optimize` alone, and "uncaptured" adds `capture=False`. "fp8" is row-wise
`torch._scaled_mm` under `torch.compile`, which is what torchao runs, on the layers that narrowbit converts.

Each contender that compiles has a process of its own, so that all compile at once, each on one core. They
then have the GPU in turn, and each time is the median over interleaved rounds. "Host" is the time until a
step returns, and "GPU" that in which a kernel runs. "First call" depends on Inductor's cache: point
TORCHINDUCTOR_CACHE_DIR at an empty folder for a first use, and run again for a later process.

    python benchmarks/models.py common
    python benchmarks/models.py flux llama --contenders fp8 narrowbit --profile
    python benchmarks/models.py generate --contenders eager narrowbit:int4_group
"""

import argparse
import multiprocessing
import statistics
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor, nn
from workloads import GROUPS, WORKLOADS, build

import narrowbit as nb

WARM_ROUNDS = 1
ROUNDS = 5
CALLS = 3
E4M3_MAX = 448
FP8_MULTIPLE = 16
STEPS_UNTIL_REPLAYED = 6
PROFILED_KERNELS = 24

CONTENDERS = ("eager", "compiled", "fp8", "uncaptured", "narrowbit", "narrowbit-compiled")
DEFAULT_CONTENDERS = ("eager", "fp8", "uncaptured", "narrowbit")
LARGE_CONTENDERS = {"generate": ("eager", "narrowbit", "narrowbit:int4_group"), "wan4": ("narrowbit",)}
BACKENDS = {"compiled": "inductor", "fp8": "inductor", "narrowbit-compiled": "narrowbit"}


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


def use_scaled_matmul(model: nn.Module) -> None:
    """Replaces the layers that narrowbit converts. Like torchao, it leaves those of unaligned sizes."""
    for entry in nb.optimize(model, attention=None, dry_run=True).converted:
        layer: Any = model.get_submodule(entry.name)
        if not any(size % FP8_MULTIPLE for size in layer.weight.shape):
            model.set_submodule(entry.name, ScaledMatmul(layer))


def idle_in_graphs() -> int:
    """The bytes that CUDA graphs keep for their work, which PyTorch does not count as allocated."""
    pooled = (part for part in torch.cuda.memory_snapshot() if any(part["segment_pool_id"]))
    return sum(part["total_size"] - part["allocated_size"] for part in pooled)


class Facts(NamedTuple):
    """What a contender's first steps showed."""

    output: np.ndarray[Any, Any]
    first_seconds: float
    peak_bytes: int
    """The most memory that a step takes or keeps, beyond the weights."""
    notes: str


class Contender:
    """One version of a model, which has run once."""

    def __init__(self, workload: str, label: str, once_compiled: Callable[[], object]) -> None:
        """`label` may end in a weight format, after a colon."""
        name, _, weight_format = label.partition(":")
        model, prepare = build(workload)
        report = None
        if name == "fp8":
            use_scaled_matmul(model)
        elif name not in ("eager", "compiled"):
            capture = "auto" if name == "narrowbit" else False
            report = nb.optimize(model, weight_format=weight_format or "auto", capture=capture)
        torch.cuda.empty_cache()

        def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
            nonlocal start
            compiled = torch._dynamo.lookup_backend(BACKENDS[name])(graph, inputs)
            # Its first run times kernels against each other, so it needs the GPU to itself.
            waiting = time.perf_counter()
            once_compiled()
            start += time.perf_counter() - waiting
            return compiled

        call = torch.compile(model, backend=backend, dynamic=False) if name in BACKENDS else model
        held = torch.cuda.memory_allocated() + idle_in_graphs()
        start = time.perf_counter()
        self._step = prepare(model, call)
        output = self._step().float().cpu().numpy()
        first_seconds = time.perf_counter() - start
        # The next steps decide what is replayed, by times that the other compilers would distort.
        once_compiled()

        with nb.trace() as calls:
            self._step()
        notes = Counter(f"{call.op} {call.backend}/{call.kernel}" for call in calls)
        notes.update(f"uncaptured: {why}" for why in (report.uncaptured.values() if report else ()))
        text = "\n".join(f"{count} x {note}" for note, count in notes.items())
        for _ in range(STEPS_UNTIL_REPLAYED):
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            self._step()
        peak = torch.cuda.max_memory_allocated() + idle_in_graphs() - held
        self._facts = Facts(output, first_seconds, peak, text)
        self.rest()

    def facts(self) -> Facts:
        """What its first steps showed."""
        return self._facts

    def rest(self) -> None:
        """Gives the memory of its steps to the other processes."""
        torch.cuda.empty_cache()

    def milliseconds(self) -> tuple[float, float]:
        """The mean time of a few steps in a row, and the host's time for one on an idle GPU."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        before = time.perf_counter()
        self._step()
        host = time.perf_counter() - before
        start.record()
        for _ in range(CALLS):
            self._step()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / CALLS, host * 1000

    def kernels(self) -> list[tuple[float, int, str]]:
        """Each kernel's microseconds and count in one step, slowest first. Later steps may be slower.

        Where kernels overlap, the time counts for the one that began first.
        """
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._step()
            torch.cuda.synchronize()
        self.rest()
        events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        times, counts, busy_until = Counter[str](), Counter[str](), 0
        for start, end, name in sorted((e.time_range.start, e.time_range.end, e.name) for e in events):
            times[name] += max(0, end - max(start, busy_until))
            counts[name] += 1
            busy_until = max(busy_until, end)
        return [(total, counts[name], name[:150]) for name, total in times.most_common()]


class Worker:
    """A process that holds some of one model's contenders."""

    def __init__(self, workload: str, labels: Sequence[str]) -> None:
        """It compiles the last of them at once."""
        self._pipe, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        self._process = context.Process(target=self._serve, args=(theirs, workload, labels[-1]), daemon=True)
        self._process.start()
        theirs.close()

    @staticmethod
    def _serve(pipe: Connection, workload: str, first: str) -> None:
        waited = False

        def wait_for_turn() -> None:
            nonlocal waited
            if not waited:
                waited = True
                pipe.send(None)
                pipe.poll(None)

        torch.set_grad_enabled(False)
        torch.set_num_threads(1)
        torch._inductor.config.compile_threads = 1
        try:
            contenders = {first: Contender(workload, first, wait_for_turn)}
            wait_for_turn()
            while True:
                label, method = pipe.recv()
                if label not in contenders:
                    contenders[label] = Contender(workload, label, wait_for_turn)
                pipe.send(getattr(contenders[label], method)())
        except Exception:
            pipe.send(RuntimeError(traceback.format_exc()))

    def send(self, label: str, method: str) -> "Worker":
        """Starts a contender's method."""
        self._pipe.send((label, method))
        return self

    def result(self) -> Any:
        """Waits for that method's result. The first call waits for the compiler instead."""
        if isinstance(result := self._pipe.recv(), Exception):
            raise result
        return result

    def stop(self) -> None:
        """Frees its memory."""
        self._process.kill()


class Contest:
    """One model's contenders."""

    def __init__(self, workload: str, labels: Sequence[str]) -> None:
        """Starts to compile."""
        self.workload = workload
        shared = sorted(
            (label for label in labels if label.partition(":")[0] not in BACKENDS),
            key=lambda label: label.startswith("narrowbit"),
        )
        groups = [shared] * bool(shared) + [[label] for label in labels if label not in shared]
        self._workers = [Worker(workload, group) for group in groups]
        owners = {label: each for group, each in zip(groups, self._workers, strict=True) for label in group}
        self._owners = {label: owners[label] for label in labels}

    def ask(self, method: str) -> list[Any]:
        """Calls a method of each contender in turn."""
        return [worker.send(label, method).result() for label, worker in self._owners.items()]

    def wait_until_compiled(self) -> None:
        """Call it once, before `run`."""
        for worker in self._workers:
            worker.result()

    def run(self, profile: bool) -> None:
        """Prints the model's table. Speed and error are against the first contender."""
        facts = self.ask("facts")
        rounds = [self.ask("milliseconds") for _ in range(WARM_ROUNDS + ROUNDS)][WARM_ROUNDS:]
        times = [[*map(statistics.median, zip(*each, strict=True))] for each in zip(*rounds, strict=True)]
        kernels, first = self.ask("kernels"), facts[0].output
        rows = []
        for label, (step, host), ran, fact in zip(self._owners, times, kernels, facts, strict=True):
            speeds = step, times[0][0] / step, host, sum(row[0] for row in ran) / 1000
            error = np.linalg.norm(fact.output - first) / np.linalg.norm(first)
            rows.append([label, *speeds, fact.first_seconds, fact.peak_bytes / 1e6, error, fact.notes])
        headers = ["", "ms", "Speed", "Host, ms", "GPU, ms", "First call, s", "Peak, MB", "Error", "Calls"]
        print(f"\n{WORKLOADS[self.workload].__doc__}")
        print(tabulate(rows, headers, floatfmt=("", ".2f", ".2f", ".2f", ".2f", ".1f", ".0f", ".2%")))
        for label, ran in zip(self._owners, kernels, strict=True) if profile else ():
            print(f"\n{label}")
            print(tabulate(ran[:PROFILED_KERNELS], ["us", "Count", "Kernel"], floatfmt=".0f"))

    def stop(self) -> None:
        """Ends its processes."""
        for worker in self._workers:
            worker.stop()


def main() -> None:
    """Compares the contenders on each model or group that was named."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=["common"], help=", ".join([*GROUPS, *WORKLOADS]))
    parser.add_argument("--contenders", nargs="+", help=f"{', '.join(CONTENDERS)}; ours may end in :FORMAT")
    parser.add_argument("--profile", action="store_true", help="list each contender's slowest kernels")
    arguments = parser.parse_args()
    names = [label.partition(":")[0] for label in arguments.contenders or ()]
    for unknown in sorted({*arguments.models} - {*WORKLOADS, *GROUPS} | {*names} - {*CONTENDERS}):
        parser.error(f"{unknown} is neither a model nor a contender")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, narrowbit {nb.__version__}")
    models = [make.__name__ for name in arguments.models for make in GROUPS.get(name) or [WORKLOADS[name]]]
    contests = [
        Contest(name, arguments.contenders or LARGE_CONTENDERS.get(name, DEFAULT_CONTENDERS))
        for name in models
    ]
    for contest in contests:
        contest.wait_until_compiled()
    for contest in contests:
        contest.run(arguments.profile)
        contest.stop()


if __name__ == "__main__":
    main()
