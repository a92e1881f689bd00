"""What `kv_cache="fp8"` costs a trained model at the end of its longest context.

The weights stay floats. `generate` is made to follow real text, and each step's KL divergence is from the
same step with a cache in the model's type.

    python benchmarks/cache_quality.py --model HuggingFaceTB/SmolLM2-135M
"""

import argparse
import copy
from typing import Any

import torch
import transformers
from torch import Tensor

import narrowbit as nb
from narrowbit.demo import sample_text


def step_logits(model: Any, text: Tensor, cache: Any) -> Tensor:
    """Log-probabilities of each decoding step, from the cache's end to the text's."""
    prompt = text[:, : cache.get_seq_length() + 1]
    out = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), past_key_values=copy.deepcopy(cache),
        prefix_allowed_tokens_fn=lambda _, so_far: [int(text[0, len(so_far)])], max_length=text.shape[1],
        return_dict_in_generate=True, output_logits=True, pad_token_id=0,
    )  # fmt: skip
    return torch.cat(out.logits[1:]).log_softmax(-1)


@torch.no_grad()
def main() -> None:
    """Prints the divergence, and how often the likeliest token is the same."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=256)
    arguments = parser.parse_args()
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    longest = model.config.max_position_embeddings
    text = tokenizer(sample_text(), truncation=True, max_length=longest, return_tensors="pt").input_ids
    text = text.to(device)
    cache = model(text[:, : -arguments.steps - 2], logits_to_keep=1).past_key_values
    found = []
    for kv_cache in (None, "fp8"):
        nb.optimize(model, weight_format=None, attention="exact", kv_cache=kv_cache)
        found.append(step_logits(model, text, cache))
    exact, rounded = found
    divergence = (exact.exp() * (exact - rounded)).sum(-1).mean()
    agreement = (exact.argmax(-1) == rounded.argmax(-1)).float().mean()
    print(f"The last {len(exact)} of {text.shape[1]} tokens: KL {divergence:.5f}, same token {agreement:.1%}")


if __name__ == "__main__":
    main()
