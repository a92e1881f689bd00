"""What each format costs trained models: GPT-2's perplexity, ViT-B's logits and MiniLM's embeddings.

The text is the Python Software Foundation's language reference. The photographs come with scikit-image:
an astronaut (NASA), a rocket (SpaceX), a cat (Stefan van der Walt) and a cup of coffee (Rachel Michetti).

    python benchmarks/quality.py auto int4_group fp8_row:fp8_row mxfp4:none
"""

import argparse
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from tabulate import tabulate
from torch import Tensor

import narrowbit as nb
from narrowbit.demo import perplexity, sample_text

SENTENCES = 32
PHOTOGRAPHS = ("astronaut", "rocket", "chelsea", "coffee")


class Subject:
    """A trained model, and a measure of it to compare with the same before `optimize`."""

    def __init__(self, model: Any, measure: Callable[[Any], Any], device: str) -> None:
        self._model = model.to(device, torch.float32 if device == "cpu" else torch.bfloat16)
        self._measure = torch.no_grad()(measure)
        self.expected = self._measure(self._model)

    def optimized(self, **options: Any) -> Any:
        """The measure after `optimize`."""
        model = copy.deepcopy(self._model)
        nb.optimize(model, strict=True, **options)
        return self._measure(model)

    def least_cosine(self, **options: Any) -> float:
        """The least cosine between a row of the measure before and after."""
        return float(torch.cosine_similarity(self.optimized(**options).float(), self.expected.float()).min())


@functools.cache
def gpt2(device: str, windows: int = 4) -> Subject:
    """Perplexity."""
    name = "openai-community/gpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return Subject(model, lambda model: perplexity(model, tokenizer, windows), device)


@functools.cache
def vit(device: str) -> Subject:
    """Each photograph's logits."""
    import skimage.data

    name = "google/vit-base-patch16-224"
    photographs = [getattr(skimage.data, photograph)() for photograph in PHOTOGRAPHS]
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(
        photographs, return_tensors="pt"
    ).pixel_values
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return Subject(model, lambda model: model(pixels.to(device, model.dtype)).logits, device)


@functools.cache
def minilm(device: str) -> Subject:
    """Each sentence's embedding, from one padded batch."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    sentences = sample_text().split(". ")[:SENTENCES]
    batch = transformers.AutoTokenizer.from_pretrained(name)(sentences, padding=True, return_tensors="pt").to(
        device
    )

    def embed(model: Any) -> Tensor:
        return torch.einsum(
            "btd,bt->bd", model(**batch).last_hidden_state.float(), batch.attention_mask.float()
        )

    return Subject(transformers.AutoModel.from_pretrained(name), embed, device)


def _perplexity_change(device: str, **options: Any) -> str:
    subject = gpt2(device)
    return f"{subject.optimized(**options) / subject.expected - 1:+.1%} of {subject.expected:.2f}"


COLUMNS: dict[str, Callable[..., str]] = {
    "gpt2": _perplexity_change,
    "vit": lambda device, **options: f"{vit(device).least_cosine(**options):.4f}",
    "minilm": lambda device, **options: f"{minilm(device).least_cosine(**options):.4f}",
}


def main() -> None:
    """Prints a row for each pair of formats."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("formats", nargs="+", metavar="WEIGHT[:INPUT]")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--models", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    parser.add_argument("--backend")
    parser.add_argument("--attention", default="auto")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()

    rows = []
    for pair in arguments.formats:
        weight_format, _, input_format = pair.partition(":")
        options = {
            "weight_format": weight_format,
            "input_format": None if input_format == "none" else input_format or "auto",
            "attention": arguments.attention,
            "backend": arguments.backend,
        }
        rows.append([pair, *(COLUMNS[model](arguments.device, **options) for model in arguments.models)])
    print(tabulate(rows, ["Formats", *arguments.models], disable_numparse=True))


if __name__ == "__main__":
    main()
