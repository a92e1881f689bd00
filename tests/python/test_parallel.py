"""Several ranks on the CPU, over gloo on the loopback interface. Each group size starts once."""

import copy
import datetime
import itertools
import multiprocessing
import os
from unittest import mock

import pytest
import tiny
import torch
import torch.distributed as dist
from measures import error
from torch import nn

import narrowbit as nb
from narrowbit import parallel


def own(tensor):
    return tensor.tensor_split(dist.get_world_size(), 2)[dist.get_rank()]


def assert_equals_one_rank(attend, tokens, kv_heads, **options):
    tensors = [torch.randn(2, heads, tokens, 32) for heads in (4, kv_heads, kv_heads)]
    options |= {"enable_gqa": True, "return_lse": True}
    for result, whole in zip(
        attend(*map(own, tensors), **options), nb.attention(*tensors, **options), strict=True
    ):
        assert error(result, own(whole)) < 1e-5


def attention_equals_one_ranks():
    methods = parallel.ulysses_attention, parallel.ring_attention
    for attend, tokens, kv_heads, is_causal in itertools.product(
        methods, (16, 17, 3), (4, 2, 1), (False, True)
    ):
        assert_equals_one_rank(attend, tokens, kv_heads, is_causal=is_causal, scale=0.3)
    assert_equals_one_rank(
        methods[0], 17, 2, attn_mask=torch.randn(4, 17, 17), sinks=torch.randn(4), window=(5, 2)
    )


def every_rank_sees_one_ranks_bad_shape():
    tensor = torch.ones(1, 4, 2, 16 if dist.get_rank() else 8)
    with pytest.raises(ValueError, match="differing only in tokens"):
        parallel.ring_attention(tensor, tensor, tensor)
    with pytest.raises(ValueError, match="3 heads"):
        parallel.ulysses_attention(*[torch.ones(1, 3, 2, 8)] * 3)


def sharded_layers_equal_whole_ones():
    plan, x = {"0": "colwise", "2": "rowwise"}, torch.randn(3, 64)
    for format in (None, "fp8_tensor", "fp8_block", "int8_row", "int4_group", "mxfp4"):
        model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 40))
        nb.optimize(model, weight_format=format, input_format=None)
        for layer in model[::2]:
            layer.weight.data += torch.randn(layer.out_features, 1) @ torch.randn(1, layer.in_features) / 50
        expected = model(x)
        parallel.shard(model, plan)
        assert model[2].weight.shape == (40, 512 // dist.get_world_size())
        assert error(model(x), expected) < 1e-5

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 40))
    nb.optimize(model, weight_format="int4_group")
    with pytest.raises(ValueError, match="2 has 128 input features"):
        parallel.shard(model, plan)
    assert model[0].out_features == 128


def llama_follows_its_tp_plan():
    model, inputs = tiny.llama()
    with pytest.raises(ValueError, match="heads"):
        parallel.shard(model)
    model.config.update({"num_attention_heads": 8, "num_key_value_heads": 4})
    nb.optimize(model := type(model)(model.config).eval(), input_format=None)
    expected = tiny.run(model, inputs)
    parallel.shard(model)
    assert model.model.layers[0].mlp.up_proj.out_features == 256 // dist.get_world_size()
    assert error(tiny.run(model, inputs), expected) < 1e-5


def flux_runs_under_diffusers_context_parallelism():
    from diffusers import ContextParallelConfig

    whole, inputs = tiny.flux()
    inputs["return_dict"] = False  # as pipelines pass it; diffusers' hooks take only tuples
    nb.optimize(whole, input_format=None)
    ranks = dist.get_world_size()
    for degrees in ({"ulysses_degree": 2, "ring_degree": ranks // 2}, {"ring_degree": ranks}):
        model = copy.deepcopy(whole)
        model.set_attention_backend("_native_cudnn" if degrees["ring_degree"] > 1 else "native")
        with mock.patch("torch.accelerator.device_count", return_value=1):  # diffusers divides by it
            model.enable_parallelism(config=ContextParallelConfig(**degrees))
        with nb.trace() as calls:
            result = tiny.run(model, inputs)
        model.set_attention_backend("native")
        assert sum(call.op == "attention" for call in calls) == 2 * degrees["ring_degree"]
        assert error(result, tiny.run(whole, inputs)) < 1e-5


def run_rank(rank, ranks, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(minutes=2), ranks, rank)
    torch.manual_seed(0)
    attention_equals_one_ranks()
    every_rank_sees_one_ranks_bad_shape()
    sharded_layers_equal_whole_ones()
    llama_follows_its_tp_plan()
    flux_runs_under_diffusers_context_parallelism()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_together_equal_one(ranks, tmp_path):
    # Ranks fork from one server, so that the libraries are imported once.
    models = ["transformers.models.llama.modeling_llama", "diffusers.models.transformers.transformer_flux"]
    multiprocessing.set_forkserver_preload(["narrowbit", *models])
    torch.multiprocessing.start_processes(
        run_rank, (ranks, tmp_path / "store"), ranks, start_method="forkserver"
    )
