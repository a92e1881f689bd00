"""Any order of `optimize`, offloading, caching, LoRA and QKV fusion is right, or is refused at once."""

import copy
import itertools
import random

import accelerate
import diffusers
import pytest
import tiny
import torch
from measures import error
from peft import LoraConfig

import narrowbit as nb

CACHE = diffusers.PyramidAttentionBroadcastConfig(
    spatial_attention_block_skip_range=2, current_timestep_callback=lambda: 999
)
TARGETS = r".*blocks.*\.(to_q|add_k_proj|net\.2|norm1\.linear)"


def offload(model, kind, device, folder):
    if kind == "sequential":
        accelerate.cpu_offload(model, torch.device(device))
        return
    options = {
        "blocks": {"num_blocks_per_group": 1},
        "leaves": {"offload_type": "leaf_level"},
        "disk": {"num_blocks_per_group": 1, "offload_to_disk_path": str(folder)},
        "streamed blocks": {"num_blocks_per_group": 1, "use_stream": True},
        "streamed leaves": {"offload_type": "leaf_level", "use_stream": True},
    }
    model.enable_group_offload(torch.device(device), **options[kind])


def add_lora(model, **options):
    model.add_adapter(LoraConfig(r=4, target_modules=TARGETS, **options))
    seeded = torch.Generator().manual_seed(1)
    for name, parameter in model.named_parameters():
        if "lora_A" in name or "lora_B" in name:
            parameter.data.copy_(torch.randn(parameter.shape, generator=seeded) / 4)


def orders(count, seed):
    """A sample of the orders in which each step has what it needs."""
    steps = "optimize", "offload", "cache", "uncache", "lora", "fuse", "qkv"
    valid = [
        order
        for order in itertools.permutations(steps)
        if order.index("cache") < order.index("uncache") and order.index("lora") < order.index("fuse")
        # diffusers' loader takes offloading off while it adds a LoRA.
        and order.index("lora") < order.index("offload")
    ]  # fmt: skip
    return random.Random(seed).sample(valid, count)


def walk(target, kind, folder):
    """After each step, the output is that of a float model that took the same steps, and never offloaded."""
    original, inputs = tiny.place(tiny.flux(), "cpu", target.dtype)
    inputs = {name: value.to(target.device) for name, value in inputs.items()}
    for number, order in enumerate(orders(12, kind)):
        model, reference, done = copy.deepcopy(original), copy.deepcopy(original).to(target.device), set()
        steps = {
            "cache": lambda each: each.enable_cache(CACHE),
            "uncache": lambda each: each.disable_cache(),
            "lora": add_lora,
            "fuse": lambda each, safe=number % 2 == 0: each.fuse_lora(safe_fusing=safe),
            "qkv": lambda each: each.fuse_qkv_projections(),
        }
        for step in order:
            if step == "optimize":
                report = nb.optimize(model, capture=False)
            elif step == "offload":
                offload(model, kind, target.device, folder / str(number))
            elif "offload" in done and "optimize" not in done and step in ("fuse", "qkv"):
                continue  # diffusers itself gets these wrong
            elif "offload" in done and (kind, step) in {
                ("disk", "fuse"),
                ("disk", "qkv"),
                ("sequential", "qkv"),
            }:
                with pytest.raises(RuntimeError, match="before offloading"):
                    steps[step](model)
            else:
                steps[step](model)
                steps[step](reference)
            done.add(step)
            if "optimize" in done and ("offload" in done or target.device == "cpu"):
                with nb.trace() as calls:
                    assert error(tiny.run(model, inputs), tiny.run(reference, inputs)) < 0.03, (order, step)
                assert sum(call.op == "attention" for call in calls) == 2, (order, step)
        if kind in ("blocks", "leaves") or order.index("optimize") < order.index("offload"):
            assert report.converted_share > 0.5, order


@pytest.mark.parametrize("kind", ["sequential", "blocks", "leaves", "disk"])
def test_orders(native, kind, tmp_path):
    walk(native, kind, tmp_path)


@pytest.mark.parametrize("kind", ["streamed blocks", "streamed leaves"])
def test_orders_with_streams(cuda, kind, tmp_path):
    walk(cuda, kind, tmp_path)


@pytest.mark.parametrize("name", ["flux", "wan"])
@pytest.mark.parametrize("format", ["auto", "4bit", "fp8_tensor"])
def test_fused_projections_keep_the_codes(name, format):
    model, inputs = getattr(tiny, name)()
    nb.optimize(model, weight_format=format, input_format=None)
    add_lora(model)
    model.fuse_lora()
    expected = tiny.run(model, inputs)
    model.fuse_qkv_projections()
    fused = [module for path, module in model.named_modules() if path.endswith("kv")]
    assert {isinstance(module, nb.QuantizedLinear) for module in fused} == {format != "fp8_tensor"}
    assert error(tiny.run(model, inputs), expected) < 1e-5


@pytest.mark.parametrize("safe", [False, True])
def test_a_merge_of_any_rank_merges_everything(safe, monkeypatch):
    monkeypatch.setattr("narrowbit.layers.weight._RANK_LIMIT", 16)
    model, inputs = tiny.flux()
    nb.optimize(model)
    add_lora(model, use_dora=True)
    expected = tiny.run(model, inputs)
    with pytest.warns(UserWarning, match="optimize again"):
        model.fuse_lora(safe_fusing=safe)
    assert {module.merged for module in model.modules() if hasattr(module, "merged")} == {True}
    assert error(tiny.run(model, inputs), expected) < 0.01


def test_a_lora_loads_and_fuses_in_a_pipeline_that_is_offloaded(native):
    pipeline, inputs = tiny.place(tiny.flux_pipeline(), "cpu", native.dtype)
    reference, inputs = tiny.place((copy.deepcopy(pipeline), inputs), native.device, native.dtype)
    layer = "transformer.transformer_blocks.0.attn.to_v"
    weights = {f"{layer}.lora_A.weight": torch.randn(4, 128), f"{layer}.lora_B.weight": torch.randn(128, 4)}
    nb.optimize(pipeline)
    if native.device == "cuda":
        pipeline.enable_sequential_cpu_offload()
    else:
        offload(pipeline.transformer, "leaves", "cpu", None)
    for each in (pipeline, reference):
        each.load_lora_weights(dict(weights))
        each.fuse_lora()
        each.unload_lora_weights()
    assert error(tiny.run(pipeline, inputs), tiny.run(reference, inputs)) < 0.03
