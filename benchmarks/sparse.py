"""Speed against error of `sparse_error`, on the Q, K and V of trained DINOv2 and on normal data.

Each error is a head's relative L2 distance from the same recipe's dense result.
"""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

import timing
import torch
from recipes import Capture
from tabulate import tabulate
from torch import Tensor

import narrowbit as nb

MODEL = "facebook/dinov2-small"
PATCH = 14
PHOTOGRAPHS = ("astronaut", "coffee", "chelsea", "rocket")


def capture(picture: str, side: int, device: str) -> list[list[Tensor]]:
    """Each layer's Q, K and V for a picture of `side` by `side` patches. "mosaic" is four photographs."""
    import skimage
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(MODEL)
    names, pixels = (PHOTOGRAPHS, side * PATCH // 2) if picture == "mosaic" else ((picture,), side * PATCH)
    images = [getattr(skimage.data, name)() for name in names]
    size = {"height": pixels, "width": pixels}
    batch = processor(images, size=size, do_center_crop=False, return_tensors="pt").pixel_values
    if picture == "mosaic":
        batch = torch.cat(batch.chunk(2), 2)
        batch = torch.cat(batch.chunk(2), 3)
    with torch.no_grad(), Capture(tokens=None) as captured:
        transformers.AutoModel.from_pretrained(MODEL, dtype=torch.float32).to(device)(batch.to(device))
    return [tensors for tensors, _ in captured.layers]


def timed(tensors: list[Tensor], **options: Any) -> tuple[Tensor, float]:
    """A call's result and its microseconds."""
    start = time.perf_counter()
    out = nb.attention(*tensors, **options).float()
    if not out.is_cuda:
        return out, 1e6 * (time.perf_counter() - start)
    return out, timing.compare_on(tensors, partial(nb.attention, **options))[0]


def rows(name: str, layers: list[list[Tensor]], recipe: str, budgets: list[float]) -> list[list[Any]]:
    """One for each budget. Speeds are over all layers together, and of the layer that gains least."""
    dense = [timed(tensors, recipe=recipe) for tensors in layers]
    found = []
    for budget in budgets:
        sparse = [timed(tensors, recipe=recipe, sparse_error=budget) for tensors in layers]
        pairs = list(zip(dense, sparse, strict=True))
        errors = torch.cat([(b - a).norm(dim=(2, 3)) / a.norm(dim=(2, 3)) for (a, _), (b, _) in pairs])
        least = min(a / b for (_, a), (_, b) in pairs)
        speed = statistics.mean(a for _, a in dense) / statistics.mean(b for _, b in sparse)
        found.append([name, budget, float(errors.mean()), float(errors.max()), speed, least])
    return found


def main() -> None:
    """Prints one table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budgets", type=float, nargs="+", default=[0.02, 0.05, 0.1, 0.2])
    parser.add_argument("--picture", default="mosaic", help="or the name of one of scikit-image's")
    parser.add_argument("--side", type=int, default=128, help="in patches; even")
    parser.add_argument("--recipe", default="exact")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tensors", type=Path, help="keeps the capture, and is read if it exists")
    arguments = parser.parse_args()
    if arguments.tensors and arguments.tensors.exists():
        layers = torch.load(arguments.tensors, map_location=arguments.device)
    else:
        layers = capture(arguments.picture, arguments.side, arguments.device)
        if arguments.tensors:
            torch.save(layers, arguments.tensors)
    torch.manual_seed(0)
    normal = [[torch.randn_like(each) for each in layers[0]] for _ in range(2)]
    table = rows("DINOv2", layers, arguments.recipe, arguments.budgets)
    table += rows("Normal", normal, arguments.recipe, [0.1])
    headers = ["Data", "sparse_error", "Mean error", "Worst head", "Speed", "Slowest layer"]
    print(tabulate(table, headers, tablefmt="github", floatfmt=("", "g", ".3f", ".3f", ".2f", ".2f")))


if __name__ == "__main__":
    main()
