"""Optimizes a small trained language model, and prints its speed, memory and quality before and after."""

import argparse
import copy
import math
import statistics
import time
from collections import Counter
from pydoc_data.topics import topics
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor

import narrowbit as nb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "In one sentence, why is the sky blue?"
WINDOW = 512
WINDOWS = 4
NEW_TOKENS = 32
ROUNDS = 3
_CHAPTERS = ("objects", "naming", "exceptions", "truth", "customization", "types")


def sample_text(chapters: tuple[str, ...] = _CHAPTERS) -> str:
    """Real prose that every Python has: chapters of the Python Software Foundation's language reference."""
    lines = (line for chapter in chapters for line in topics[chapter].splitlines())
    return " ".join(" ".join(line for line in lines if any(map(str.isalpha, line))).split())


@torch.no_grad()
def perplexity(model: Any, tokenizer: Any, windows: int = WINDOWS) -> float:
    """A causal language model's perplexity on the start of `sample_text`."""
    tokens = tokenizer(sample_text(), truncation=True, max_length=windows * WINDOW, return_tensors="pt")
    pieces = tokens.input_ids.to(model.device).split(WINDOW, dim=1)
    return math.exp(statistics.fmean(model(piece, labels=piece).loss.item() for piece in pieces))


def _generate(model: Any, prompt: Any, count: int = NEW_TOKENS) -> tuple[Tensor, float]:
    """The new, greedy tokens, and how many came per second."""
    start = time.perf_counter()
    limits = {"min_new_tokens": count, "max_new_tokens": count}
    tokens = model.generate(**prompt, **limits, do_sample=False, pad_token_id=0)[0].cpu()
    return tokens[-count:], count / (time.perf_counter() - start)


def _ask(tokenizer: Any) -> Any:
    """The question, as a chat if the model is made for one."""
    if tokenizer.chat_template is None:
        return tokenizer(PROMPT, return_tensors="pt")
    chat = [{"role": "user", "content": PROMPT}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


def main() -> None:
    """Runs the demo."""
    parser = argparse.ArgumentParser(prog="python -m narrowbit.demo", description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--weight-format", default="auto")
    arguments = parser.parse_args()
    try:
        import transformers
    except ImportError:
        parser.exit(1, "The demo needs transformers: pip install transformers\n")

    transformers.logging.set_verbosity_error()
    dtype = torch.float32 if arguments.device == "cpu" else torch.bfloat16
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
        before = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
        after = copy.deepcopy(before.to(arguments.device))
        # In so small a model, the head is much of what a step reads.
        head = [name for name, module in after.named_modules() if module is after.get_output_embeddings()]
        report = nb.optimize(after, weight_format=arguments.weight_format, include=head)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    print(f"narrowbit.optimize({arguments.model}) on {arguments.device}\n\n{report}\n", flush=True)

    models = before, after
    prompt = _ask(tokenizer).to(arguments.device)
    with nb.trace() as calls:
        texts = [tokenizer.decode(_generate(model, prompt)[0]) for model in models]
    _generate(after, prompt, 3 * NEW_TOKENS)  # long enough for the CPU to record its steps
    speeds = [[_generate(model, prompt)[1] for model in models] for _ in range(ROUNDS)]
    figures = {
        "Generation, tokens/s": map(statistics.median, zip(*speeds, strict=True)),
        "Weights, MB": (report.bytes_before / 1e6, report.bytes_after / 1e6),
        "Perplexity on real text": (perplexity(model, tokenizer) for model in models),
    }
    rows = [(name, old, new, new / old) for name, (old, new) in figures.items()]
    print(tabulate(rows, ["", "Before", "After", "Ratio"], floatfmt=("", ".2f", ".2f", ".3f")))
    print(f"\n{PROMPT}\nBefore: {texts[0]!r}\nAfter:  {texts[1]!r}\n")
    kernels = Counter((call.op, call.backend, call.kernel) for call in calls)
    print(
        tabulate(
            [(*kernel, count) for kernel, count in kernels.items()], ["Ran", "Back end", "Kernel", "Calls"]
        )
    )


if __name__ == "__main__":
    main()
