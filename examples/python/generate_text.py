"""Answers a question with a transformers chat model whose weights are in 8 or 4 bits."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import narrowbit as nb

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--weight-format", default="auto", help="such as 4bit or int8_row")
parser.add_argument("--kv-cache", choices=["fp8"])
parser.add_argument("--tokens", type=int, default=64, help="the most that the answer may have")
arguments = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)

# Optimized before it moves, the model never needs room on the GPU for its 16-bit weights.
print(nb.optimize(model, weight_format=arguments.weight_format, kv_cache=arguments.kv_cache, device=device))
model.to(device)

if tokenizer.chat_template is None:
    inputs = tokenizer(arguments.prompt, return_tensors="pt")
else:
    chat = [{"role": "user", "content": arguments.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
model.generate(**inputs.to(device), max_new_tokens=arguments.tokens, streamer=streamer)
