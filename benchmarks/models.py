"""Whole models on a GPU: eager bf16, compiled bf16, compiled FP8 and narrowbit, side by side.

The models have full width, few layers and random weights. "fp8" is row-wise `torch._scaled_mm` under
`torch.compile`, which is what torchao runs, on the layers that narrowbit converts. Contenders are
interleaved, and each time is the median over the rounds.

    python benchmarks/models.py flux llama --contenders eager narrowbit
    python benchmarks/models.py generate --contenders compiled narrowbit-compiled --weight-format int4_group
"""

import argparse
import copy
import functools
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn

import narrowbit as nb

ROUNDS = 7
CALLS = 3
PROMPT = 512
CACHE = 1024
E4M3_MAX = 448

Step = Callable[[], Tensor]
Workload = tuple[nn.Module, Callable[[nn.Module, Any], Step]]
"""A model, and what makes one step from a version of it and the function that calls that version."""


def normal(*shape: int) -> Tensor:
    """A model input."""
    return torch.randn(shape, dtype=torch.bfloat16)


def forward_pass(model: nn.Module, **inputs: Any) -> Workload:
    """A workload whose step is one call."""

    def step(call: Any) -> Tensor:
        output = call(**inputs)
        return output if isinstance(output, Tensor) else output[0]  # type: ignore[no-any-return]

    return model, lambda _, call: functools.partial(step, call)


def flux() -> Workload:
    """FLUX.1: 2 double and 4 single blocks, 4096 + 512 tokens."""
    from diffusers import FluxTransformer2DModel

    grid = torch.cartesian_prod(torch.arange(1), torch.arange(64), torch.arange(64))
    return forward_pass(
        FluxTransformer2DModel(num_layers=2, num_single_layers=4),
        hidden_states=normal(1, 4096, 64),
        encoder_hidden_states=normal(1, 512, 4096),
        pooled_projections=normal(1, 768),
        timestep=torch.tensor([0.5]),
        img_ids=grid.float(),
        txt_ids=torch.zeros(512, 3),
    )


def sd3() -> Workload:
    """SD3.5 large: 3 blocks, batch 2, 4096 + 333 tokens."""
    from diffusers import SD3Transformer2DModel

    model = SD3Transformer2DModel(
        num_layers=3, num_attention_heads=38, caption_projection_dim=2432, qk_norm="rms_norm"
    )
    return forward_pass(
        model,
        hidden_states=normal(2, 16, 128, 128),
        encoder_hidden_states=normal(2, 333, 4096),
        pooled_projections=normal(2, 2048),
        timestep=torch.tensor([500.0, 500.0]),
    )


def wan() -> Workload:
    """Wan2.1 1.3B: 2 blocks, 32760 tokens."""
    from diffusers import WanTransformer3DModel

    return forward_pass(
        WanTransformer3DModel(num_layers=2, num_attention_heads=12, ffn_dim=8960),
        hidden_states=normal(1, 16, 21, 60, 104),
        encoder_hidden_states=normal(1, 512, 4096),
        timestep=torch.tensor([500]),
    )


def vit() -> Workload:
    """ViT-L/16: 6 blocks, batch 64."""
    import timm

    return forward_pass(timm.create_model("vit_large_patch16_224", depth=6), x=normal(64, 3, 224, 224))


def llama_config(layers: int) -> Any:
    """Llama 3 8B's widths."""
    from transformers import LlamaConfig

    widths = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
    return LlamaConfig(num_hidden_layers=layers, num_attention_heads=32, num_key_value_heads=8, **widths)


def llama() -> Workload:
    """Llama 8B: 3 layers and no head, 4096 tokens."""
    from transformers import LlamaModel

    return forward_pass(
        LlamaModel(llama_config(3)), input_ids=torch.randint(1000, (1, 4096)), use_cache=False
    )


def generate() -> Workload:
    """All of Llama 8B: one token at batch 1, with a static cache, replayed from a CUDA graph."""
    from transformers import AutoModelForCausalLM, StaticCache

    prompt = torch.randint(1000, (1, PROMPT))

    def prepare(model: nn.Module, call: Any) -> Step:
        cache = StaticCache(model.config, max_cache_len=CACHE)
        model(prompt, past_key_values=cache, logits_to_keep=1)
        token = prompt[:, :1].clone()
        return captured(lambda: call(token, past_key_values=cache).logits)

    return AutoModelForCausalLM.from_config(llama_config(32), dtype=torch.bfloat16), prepare


def captured(step: Step) -> Step:
    """`step` as a CUDA graph."""
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step()

    def replay(_owner_of_inputs: Step) -> Tensor:
        graph.replay()
        return output

    # A graph holds only addresses: the tensors that it reads must outlive it.
    return functools.partial(replay, step)


WORKLOADS = {make.__name__: make for make in (flux, sd3, wan, vit, llama, generate)}
CONTENDERS = ("eager", "compiled", "fp8", "narrowbit", "narrowbit-compiled")


def to_fp8_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and scales, in PyTorch's own operations."""
    scales = matrix.abs().amax(-1, keepdim=True).float().clamp_min(1e-12) / E4M3_MAX
    return (matrix / scales).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn), scales


class ScaledMatmul(nn.Module):
    """A linear layer on `torch._scaled_mm`."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.codes, self.scales = map(nn.Buffer, to_fp8_rows(layer.weight))
        self.bias = layer.bias

    def forward(self, input: Tensor) -> Tensor:
        """Quantizes the input's rows, and multiplies."""
        codes, scales = to_fp8_rows(input.flatten(0, -2))
        out = torch._scaled_mm(
            codes, self.codes.T, scales, self.scales.T, self.bias, out_dtype=input.dtype, use_fast_accum=True
        )
        return out.unflatten(0, input.shape[:-1])


def build(name: str) -> Workload:
    """A workload on the GPU, in bf16."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, prepare = WORKLOADS[name]()
    return nn.Module.to(model, "cuda", torch.bfloat16).eval().requires_grad_(False), prepare


@dataclass
class Contender:
    """One version of a model, ready to be timed."""

    step: Step
    output: Tensor
    kernels: Counter[str]
    times: list[float]


def enter(name: str, workload: Workload, weight_format: str = "auto") -> Contender:
    """Makes a contender from a copy of the model, and runs it once."""
    model, prepare = workload
    if name == "fp8":
        model = copy.deepcopy(model)
        for entry in nb.optimize(model, attention=None, dry_run=True).converted:
            model.set_submodule(entry.name, ScaledMatmul(model.get_submodule(entry.name)))
    elif name.startswith("narrowbit"):
        model = copy.deepcopy(model)
        nb.optimize(model, weight_format=weight_format, strict=True)
    call: Any = model
    if name not in ("eager", "narrowbit"):
        call = torch.compile(model, backend="narrowbit" if "narrowbit" in name else "inductor", dynamic=False)
    with nb.trace() as calls:
        step = prepare(model, call)
        output = step().float().clone()
    return Contender(step, output, Counter(f"{call.op} {call.backend}/{call.kernel}" for call in calls), [])


def milliseconds(step: Step) -> float:
    """The mean time of a few steps in a row."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    step()
    start.record()
    for _ in range(CALLS):
        step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / CALLS


def compare(name: str, names: list[str], weight_format: str) -> None:
    """Prints one model's table. Speed and error are against the first contender."""
    torch.compiler.reset()
    workload = build(name)
    contenders = {name: enter(name, workload, weight_format) for name in names}
    for _ in range(ROUNDS):
        for contender in contenders.values():
            contender.times.append(milliseconds(contender.step))

    first, rows = contenders[names[0]], []
    for label, contender in contenders.items():
        time = statistics.median(contender.times)
        error = ((contender.output - first.output).norm() / first.output.norm()).item()
        kernels = "\n".join(f"{count} x {kernel}" for kernel, count in contender.kernels.items())
        rows.append([label, time, statistics.median(first.times) / time, error, kernels])
    print(f"\n{WORKLOADS[name].__doc__}")
    print(
        tabulate(rows, ["", "ms", "Speed", "Error", "Calls"], floatfmt=("", ".2f", ".2f", ".2%")), flush=True
    )


def main() -> None:
    """Compares the contenders on each model that was named."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", choices=WORKLOADS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--weight-format", default="auto")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, narrowbit {nb.__version__}")
    with torch.no_grad():
        for name in arguments.models:
            compare(name, arguments.contenders, arguments.weight_format)


if __name__ == "__main__":
    main()
