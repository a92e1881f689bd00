"""Generates text with a transformers model whose weights are in 8 or 4 bits."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import narrowbit as nb

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt")
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--weight-format", default="auto", help="such as int8_row or int4_group")
arguments = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)

# Optimized before it moves, the model never needs room on the GPU for its 16-bit weights.
print(nb.optimize(model, weight_format=arguments.weight_format, device=device))
model.to(device)

tokens = model.generate(**tokenizer(arguments.prompt, return_tensors="pt").to(device), max_new_tokens=20)
print(tokenizer.decode(tokens[0]))
