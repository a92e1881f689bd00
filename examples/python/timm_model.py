"""Optimizes a timm model within an error budget, measured on an image of your own."""

import argparse

import timm
import torch
from PIL import Image

import narrowbit as nb

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image")
parser.add_argument("--model", default="vit_base_patch16_224", help="a timm name, or local-dir:FOLDER")
parser.add_argument("--max-error", type=float, default=0.05)
arguments = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
model = timm.create_model(arguments.model, pretrained=True).to(device, dtype).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
pixels = transform(Image.open(arguments.image).convert("RGB"))[None].to(device, dtype)

print(nb.optimize(model, example_inputs={"x": pixels}, max_error=arguments.max_error))
with torch.no_grad():
    print("Likeliest classes:", model(pixels)[0].topk(5).indices.tolist())
