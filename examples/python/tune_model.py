"""Tunes the kernels for your own model's calls. Later runs on this machine use the winners."""

import argparse

import torch
from torch import nn

import narrowbit as nb

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", help="a file to write, in place of your tuning folder")
arguments = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)).to(device, dtype)
nb.optimize(model)

# Trace every input size that matters to you.
with torch.no_grad(), nb.trace() as calls:
    for tokens in (1, 64):
        model(torch.randn(tokens, 256, device=device, dtype=dtype))

for result in nb.tune(calls, output=arguments.output):
    print(result)
print(nb.explain(calls[0]))
