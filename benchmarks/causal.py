"""`auto` beside `exact` on long causal and windowed calls: times, and errors on a trained model's heads.

The trained heads are one from every sixth layer of Granite 3.1 1B, over all of quality.py's text.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch
from recipes import Capture
from tabulate import tabulate
from timing import compare_on, normal
from torch import Tensor

import narrowbit as nb

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
HEADS, KV_HEADS = 32, 8
# Queries, keys, dim, and the window.
SHAPES = [
    *((tokens, tokens, 128, None) for tokens in (10240, 16384, 32768)),
    (4096, 32768, 128, None),
    (32768, 32768, 128, 8192),
    *((tokens, tokens, 64, None) for tokens in (12288, 32768)),
]

attend = partial(nb.attention, is_causal=True, causal_align="bottom_right", enable_gqa=True)


@torch.no_grad()
def trained_heads() -> Tensor:
    """Q, K and V, as [3, 1, heads, tokens, dim]."""
    import transformers

    from narrowbit.demo import sample_text

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    text = transformers.AutoTokenizer.from_pretrained(MODEL)(sample_text(), return_tensors="pt").input_ids
    with Capture(None) as seen:
        model(text, use_cache=False, logits_to_keep=1)
    heads = torch.stack([torch.stack([each[:, 0] for each in layer]) for layer, _ in seen.layers[3::6]], 2)
    heads[0] *= model.config.attention_multiplier * heads.shape[-1] ** 0.5  # for the default scale
    return heads


def times(tensors: list[Tensor], **options: Any) -> list[float]:
    """Microseconds in `exact` and under `auto`, and their ratio."""
    ways = [partial(attend, recipe=recipe, **options) for recipe in ("exact", "auto")]
    exact, auto = compare_on(tensors, *ways)
    return [exact, auto, exact / auto]


def main() -> None:
    """Prints the times, and then each trained head's error."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=Path, help="keeps the trained heads, and is read if it exists")
    path = parser.parse_args().tensors
    heads = torch.load(path) if path and path.exists() else trained_heads()
    if path and not path.exists():
        torch.save(heads, path)
    heads = heads.cuda()
    rows = []
    for queries, keys, dim, window in SHAPES:
        tensors = [
            normal(1, HEADS, queries, dim),
            normal(1, KV_HEADS, keys, dim),
            normal(1, KV_HEADS, keys, dim),
        ]
        rows.append(["Normal", queries, keys, dim, window, *times(tensors, window=(window, None))])
    *_, count, tokens, dim = heads.shape
    rows.append(
        ["Trained", tokens, tokens, dim, None, *times(list(heads.repeat(1, 1, HEADS // count, 1, 1)))]
    )
    columns = ["Data", "Queries", "Keys", "Dim", "Window", "exact, us", "auto, us", "Ratio"]
    print(torch.cuda.get_device_name(), tabulate(rows, columns, "github", floatfmt=".2f"), sep="\n")
    exact, auto = (attend(*heads, recipe=recipe)[0].float().flatten(1) for recipe in ("exact", "auto"))
    print("Errors:", *(f"{each:.1%}" for each in (auto - exact).norm(dim=1) / exact.norm(dim=1)))


if __name__ == "__main__":
    main()
