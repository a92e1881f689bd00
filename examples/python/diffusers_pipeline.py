"""Makes an image with a diffusers pipeline, keeping attention exact for the sampler's first steps."""

import argparse
import contextlib

import torch
from diffusers import DiffusionPipeline

import narrowbit as nb

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="such as black-forest-labs/FLUX.1-dev, or a folder")
parser.add_argument("prompt")
parser.add_argument("--steps", type=int, default=28)
parser.add_argument("--exact-steps", type=int, default=2)
parser.add_argument("--output", default="image.png")
arguments = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
pipeline = DiffusionPipeline.from_pretrained(arguments.model, dtype=dtype)
print(nb.optimize(pipeline, device=device))
pipeline.to(device)

with contextlib.ExitStack() as first_steps:
    if arguments.exact_steps > 0:
        first_steps.enter_context(nb.recipe("exact"))

    def after_step(pipeline, step, timestep, tensors):
        if step + 1 == arguments.exact_steps:
            first_steps.close()
        return tensors

    images = pipeline(
        arguments.prompt, num_inference_steps=arguments.steps, callback_on_step_end=after_step
    ).images
images[0].save(arguments.output)
