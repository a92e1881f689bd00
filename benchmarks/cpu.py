"""Times the CPU back end beside PyTorch's f32 operations, on the same threads.

Inputs are random normal. Weights rotate through at least 200 MB, so that none stays in the cache,
and the input's quantization is included. Contenders take turns; a time is the median of its rounds.
"""

import argparse
import copy
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

import narrowbit as nb

ROTATION_BYTES = 200e6
ROUND_SECONDS = 0.02

# Equivalent calls on separate copies of the data.
Calls = list[Callable[[], object]]


def print_row(title: str, name: str, seconds: float, reference: float) -> None:
    print(f"{title:<32}{name:<12}{seconds * 1e3:9.3f} ms{reference / seconds:7.2f}x", flush=True)


def report(title: str, contenders: dict[str, Calls], rounds: int) -> None:
    """Prints each contender's time, and its speed as a multiple of the first one's."""
    turns = {name: itertools.cycle(calls) for name, calls in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, calls in turns.items():
            start, count = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < ROUND_SECONDS:
                next(calls)()
                count += 1
            times[name].append(elapsed / count)
    medians = {name: statistics.median(taken[1:]) for name, taken in times.items()}
    reference = next(iter(medians.values()))
    for name, median in medians.items():
        print_row(title, name, median, reference)


def copies(size: int) -> range:
    return range(1 + int(ROTATION_BYTES // size))


def time_linear(options: argparse.Namespace) -> None:
    n, k = options.weight
    weight = torch.randn(n, k)
    floats = [weight.clone() for _ in copies(weight.nbytes)]
    packed = {}
    for name in options.formats:
        quantized = nb.quantize(weight, name)
        packed[name] = [nb.pack(quantized, backend="cpu") for _ in copies(quantized.data.nbytes)]
    input_format = None if options.weight_only else "int8_group"
    for m in options.rows:
        x = torch.randn(m, k)
        contenders: dict[str, Calls] = {"torch": [partial(functional.linear, x, w) for w in floats]}
        for name, weights in packed.items():
            contenders[name] = [partial(nb.linear, x, w, input_format=input_format) for w in weights]
        report(f"linear {m}, {n}, {k}", contenders, options.rounds)


def time_attention(rounds: int) -> None:
    heads, keys, dim = 12, 1024, 64
    key, value = torch.randn(2, 1, heads, keys, dim)
    for queries, causal in [(keys, False), (keys, True), (1, False)]:
        operands = torch.randn(1, heads, queries, dim), key, value
        contenders: dict[str, Calls] = {
            "torch": [partial(functional.scaled_dot_product_attention, *operands, is_causal=causal)],
            "exact": [partial(nb.attention, *operands, is_causal=causal)],
        }
        report(
            f"attention {queries} x {keys}{', causal' if causal else ''}",
            contenders,
            rounds,
        )


def time_generation(name: str, rounds: int) -> None:
    """A token of a trained model's plain `generate`, after a prompt of 120."""
    import transformers
    from generation import measure, seconds

    floats = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    floats.generation_config.update(eos_token_id=None, pad_token_id=0)
    models = {"torch": floats, "default": copy.deepcopy(floats), "captured": copy.deepcopy(floats)}
    nb.optimize(models["default"], include=["lm_head"])
    nb.optimize(models["captured"], include=["lm_head"], capture=True)
    prompt, speeds = torch.randint(1, 1000, (1, 120)), []
    for title, model in models.items():
        seconds(model, prompt, 128)
        speeds.append(measure(model, prompt, 128, rounds)[0])
        print_row("generate", title, 1 / speeds[-1], 1 / speeds[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["linear", "attention"])
    parser.add_argument(
        "--generate", metavar="MODEL", help="time only this model of the Hub, its head included"
    )
    parser.add_argument("--weight", type=int, nargs=2, default=[4096, 14336], metavar=("N", "K"))
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 256], metavar="M")
    parser.add_argument("--formats", nargs="+", default=["int8_row", "int4_group", "mxfp4"])
    parser.add_argument("--weight-only", action="store_true", help="leave inputs in f32")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    print(f"torch {torch.__version__}, {options.threads} threads, {torch.backends.cpu.get_cpu_capability()}")
    if options.generate:
        time_generation(options.generate, options.rounds)
        return
    with torch.inference_mode():
        if options.only != "attention":
            time_linear(options)
        if options.only != "linear":
            time_attention(options.rounds)


if __name__ == "__main__":
    main()
