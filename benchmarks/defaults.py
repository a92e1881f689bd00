"""Measures how far the cost models' choices are from tuned ones, on random linear layers that no table holds.

python benchmarks/defaults.py --shapes 30 --seed 0

Other options go to `narrowbit tune`. Your own tuning tables are neither read nor changed.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
from typing import Any

WIDTHS = (768, 1024, 1536, 2048, 2560, 3072, 3584, 4096, 5120, 6144, 7168, 8192)
OPERANDS = (
    "input=fp8_row weight=fp8_row accumulate=fast",
    "input=fp8_row weight=fp8_row",
    "input=fp8_group weight=fp8_block",
    "input=int8_row weight=int8_row",
    "input=mxfp4 weight=mxfp4 accumulate=fast",
    "input=mxfp8 weight=mxfp8 accumulate=fast",
    "weight=mxfp4",
    "weight=int4_group",
    "weight=int8_row",
    "weight=fp8_row",
)


def random_layer(generator: random.Random) -> str:
    """One rank's share of a transformer's layer, with 1 to 8192 tokens, even on a logarithmic scale."""
    width = generator.choice(WIDTHS)
    inner = round(width * generator.uniform(2.6, 4) / 512) * 512
    ranks = generator.choice((1, 1, 2, 4)) if width >= 4096 else 1
    n, k = generator.choice(
        [
            (generator.choice((3, 6)) * width // 2 // ranks, width),  # Q, K and V
            (width, width // ranks),
            (generator.choice((1, 2)) * inner // ranks, width),
            (width, inner // ranks),
        ]
    )
    return f"linear m={int(2 ** generator.uniform(0, 13))} n={n} k={k} {generator.choice(OPERANDS)}"


def run(tool: str, problems: list[str], options: list[str]) -> list[dict[str, Any]]:
    """The results of one of the program's commands, which starts with an empty tuning folder."""
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            ["narrowbit", tool, "--json", *options, *" ".join(problems).split()],
            env=os.environ | {"NARROWBIT_TUNING_DIR": folder},
            stdout=subprocess.PIPE,
            check=False,
        )
    if done.returncode != 0:
        raise SystemExit(f"`narrowbit {tool}` ended with status {done.returncode}")
    return json.loads(done.stdout)["results"]


def main() -> None:
    """Prints each layer's two times, then the geometric mean of their ratios."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="cuda")
    arguments, tune_options = parser.parse_known_args()
    if arguments.shapes < 1:
        parser.error("--shapes must be at least 1")
    backend = ["--backend", arguments.backend]

    generator = random.Random(arguments.seed)
    layers = [random_layer(generator) for _ in range(2 * arguments.shapes)]
    untabled = {
        result["key"]: result["problem"]
        for result in run("explain", layers, backend)
        if result["source"] == "cost model"
    }
    ratios = []
    for result in run("tune", list(untabled.values())[: arguments.shapes], backend + tune_options):
        if result["tried"] < result["candidates"]:
            raise SystemExit(f"{result['problem']} was not searched whole: give a larger --budget")
        before, after = result["before"], result["after"]
        ratios.append(before["seconds"] / after["seconds"])
        print(f"{ratios[-1]:.3f}  {result['problem']}")
        for label, pick in {"default": before, "tuned": after}.items():
            print(f"       {label:7} {pick['seconds'] * 1e6:8.1f} us  {pick['kernel']} {pick['config']}")
    mean = statistics.geometric_mean(ratios)
    print(f"default over tuned, {len(ratios)} layers: geometric mean {mean:.3f}, worst {max(ratios):.3f}")


if __name__ == "__main__":
    main()
