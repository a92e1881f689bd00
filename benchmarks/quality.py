"""What each format costs trained models, as the distance of their outputs from those in f32.

    python benchmarks/quality.py auto fp8_row/fp8_row int4_group:64/none@nearest 4bit@compensated

A setting is WEIGHT[/INPUT][@ROUNDING]. Compensated rounding takes examples that the measure does not use.

The text is the Python Software Foundation's language reference. The photographs come with scikit-image.
Those that are measured show an astronaut (NASA), a rocket (SpaceX), a cat (Stefan van der Walt) and a cup
of coffee (Rachel Michetti).
"""

import argparse
import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import narrowbit as nb
from narrowbit.demo import WINDOW, sample_text

SENTENCES = 32
PHOTOGRAPHS = ("astronaut", "rocket", "chelsea", "coffee")
EXAMPLE_WINDOWS = 16
EXAMPLE_CHAPTERS = ("compound", "comparisons", "calls")
EXAMPLE_PHOTOGRAPHS = ("camera", "coins", "moon", "page", "hubble_deep_field", "immunohistochemistry")


@dataclass
class Subject:
    """A trained model in f32, and how to compare it with the same after `optimize`."""

    model: Any
    inputs: list[dict[str, Any]]
    examples: list[dict[str, Any]]
    read: Callable[[Any, dict[str, Any]], Tensor]
    """The rows of an output that are compared."""
    compare: Callable[[Tensor, Tensor], dict[str, float]]

    @torch.no_grad()
    def outputs(self, model: Any = None) -> Tensor:
        """Those of a model, or of the one in f32."""
        model = model or self.model
        batches = (_placed(each, model) for each in self.inputs)
        return torch.cat([self.read(model(**batch), batch).float().cpu() for batch in batches])

    @functools.cached_property
    def expected(self) -> Tensor:
        """The outputs in f32."""
        return self.outputs()

    def measure(self, device: str, **options: Any) -> dict[str, float]:
        """The figures after `optimize`. On a GPU the model is in bf16."""
        model = copy.deepcopy(self.model).to(device, torch.float32 if device == "cpu" else torch.bfloat16)
        if options.get("rounding") == "compensated":
            options["example_inputs"] = [_placed(each, model) for each in self.examples]
        nb.optimize(model, strict=True, capture=False, **options)
        return self.compare(self.outputs(model), self.expected)


def _placed(batch: dict[str, Any], model: Any) -> dict[str, Tensor]:
    return {
        name: each.to(model.device, model.dtype if each.is_floating_point() else None)
        for name, each in batch.items()
    }


def _divergences(actual: Tensor, expected: Tensor) -> Tensor:
    """The KL divergence between each pair of rows of log-probabilities."""
    pieces = zip(torch.split(actual, 64), torch.split(expected, 64), strict=True)
    return torch.cat([(wanted.exp() * (wanted - found)).sum(1) for found, wanted in pieces])


def _cosine(actual: Tensor, expected: Tensor) -> dict[str, float]:
    cosines = torch.cosine_similarity(actual.double(), expected.double())
    return {"mean cosine": float(cosines.mean()), "least cosine": float(cosines.min())}


def language(name: str, windows: int = 4) -> Subject:
    """The next token's distribution, in windows of 512 tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def cut(text: str, count: int) -> list[dict[str, Any]]:
        tokens = tokenizer(text, truncation=True, max_length=count * WINDOW, return_tensors="pt").input_ids
        return [{"input_ids": piece} for piece in tokens.split(WINDOW, 1)]

    inputs = cut(sample_text(), windows)
    following = torch.cat([each["input_ids"][0, 1:] for each in inputs])

    def compare(actual: Tensor, expected: Tensor) -> dict[str, float]:
        divergences = _divergences(actual, expected).view(windows, -1)
        return {
            "KL": float(divergences.mean()),
            "KL past first tokens": float(divergences[:, 1:].mean()),
            "perplexity": math.exp(F.nll_loss(actual, following)),
        }

    return Subject(
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        inputs,
        cut(sample_text(EXAMPLE_CHAPTERS), EXAMPLE_WINDOWS),
        lambda output, _: output.logits[0, :-1].float().log_softmax(-1),
        compare,
    )


def vit() -> Subject:
    """Each photograph's logits."""
    import skimage

    name = "google/vit-base-patch16-224"
    processor = transformers.AutoImageProcessor.from_pretrained(name)

    def batch(names: tuple[str, ...]) -> list[dict[str, Any]]:
        images = [getattr(skimage.data, each)() for each in names]
        images = [skimage.color.gray2rgb(each) if each.ndim == 2 else each for each in images]
        return [dict(processor(images, return_tensors="pt"))]

    def compare(actual: Tensor, expected: Tensor) -> dict[str, float]:
        divergences = _divergences(actual.log_softmax(-1), expected.log_softmax(-1))
        return {"KL": float(divergences.mean())} | _cosine(actual, expected)

    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return Subject(
        model, batch(PHOTOGRAPHS), batch(EXAMPLE_PHOTOGRAPHS), lambda output, _: output.logits, compare
    )


def minilm() -> Subject:
    """Each sentence's embedding, from one padded batch."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def batch(text: str, **options: Any) -> list[dict[str, Any]]:
        return [dict(tokenizer(text.split(". ")[:SENTENCES], padding=True, return_tensors="pt", **options))]

    def embed(output: Any, batch: dict[str, Any]) -> Tensor:
        return torch.einsum("btd,bt->bd", output.last_hidden_state.float(), batch["attention_mask"].float())

    examples = batch(sample_text(EXAMPLE_CHAPTERS), truncation=True, max_length=64)
    return Subject(
        transformers.AutoModel.from_pretrained(name), batch(sample_text()), examples, embed, _cosine
    )


SUBJECTS: dict[str, Callable[[], Subject]] = {
    "smollm2-135m": functools.partial(language, "HuggingFaceTB/SmolLM2-135M"),
    "smollm2-360m": functools.partial(language, "HuggingFaceTB/SmolLM2-360M"),
    "granite-moe": functools.partial(language, "ibm-granite/granite-3.1-1b-a400m-instruct"),
    "gpt2": functools.partial(language, "openai-community/gpt2"),
    "vit": vit,
    "minilm": minilm,
}


def options_of(setting: str) -> dict[str, Any]:
    """`optimize`'s arguments for WEIGHT[/INPUT][@ROUNDING]."""
    formats, _, rounding = setting.partition("@")
    weight, _, input = formats.partition("/")
    input_format = None if input == "none" else input or "auto"
    return {"weight_format": weight, "input_format": input_format, "rounding": rounding or "auto"}


def main() -> None:
    """Prints a line for each model and setting, as it is measured."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("settings", nargs="+", metavar="WEIGHT[/INPUT][@ROUNDING]")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--models", nargs="+", choices=SUBJECTS, default=[name for name in SUBJECTS if name != "granite-moe"]
    )
    parser.add_argument("--backend")
    parser.add_argument("--attention", default="auto")
    parser.add_argument("--hadamard", action="store_true", help="turns the named formats too")
    parser.add_argument("--include", nargs="+", default=())
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    common = {name: getattr(arguments, name) for name in ("backend", "attention", "include")}
    common["hadamard"] = arguments.hadamard or "auto"

    def show(name: str, setting: str, figures: dict[str, float]) -> None:
        print(
            f"{name:13} {setting:32}",
            *(f" {what} {value:.6g}" for what, value in figures.items()),
            flush=True,
        )

    for name in arguments.models:
        subject = SUBJECTS[name]()
        show(name, "f32", subject.compare(subject.expected, subject.expected))
        for setting in arguments.settings:
            show(name, setting, subject.measure(arguments.device, **options_of(setting), **common))


if __name__ == "__main__":
    main()
