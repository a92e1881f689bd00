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
    tensor = torch.ones(1, 4, 2, 8, dtype=torch.float16 if dist.get_rank() else torch.bfloat16)
    with pytest.raises(TypeError, match="the same on every rank"):
        parallel.ulysses_attention(tensor, tensor, tensor)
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
    for format in ("auto", "uint4_group:32+bf16"):  # each share is part of one turned run
        nb.optimize(turned := copy.deepcopy(model), weight_format=format, hadamard=True, input_format=None)
        turned[2].weight.data += torch.randn(40, 1) @ torch.randn(1, 128) / 50
        expected = turned(x)
        parallel.shard(turned, plan)
        assert error(turned(x), expected) < 1e-5
    nb.optimize(model, weight_format="int4_group")
    with pytest.raises(ValueError, match="2 has 128 input features"):
        parallel.shard(model, plan)
    assert model[0].out_features == 128
    with pytest.raises(ValueError, match="0 cannot be split: Router has its own forward"):
        parallel.shard(nn.Sequential(type("Router", (nn.Linear,), {"forward": torch.topk})(8, 8)), plan)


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


def optimize_converts_the_shares_that_transformers_loaded(folder):
    import transformers

    model, inputs = tiny.llama(attention_bias=True, mlp_bias=True)
    model.config.update({"num_attention_heads": 8, "num_key_value_heads": 4})
    whole = type(model)(model.config).eval()
    for name, parameter in whole.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.1)
    whole.save_pretrained(folder)
    dist.barrier()
    config = transformers.DistributedConfig(tp_size=dist.get_world_size(), tp_plan="auto")
    split = type(model).from_pretrained(folder, distributed_config=config)

    # A share is whole groups, so its codes are those of the whole weight.
    options = {"weight_format": "int4_group", "group_size": 32, "input_format": None, "strict": True}
    with pytest.raises(ValueError, match="split across ranks"):
        nb.optimize(split, example_inputs=inputs)
    reports = [nb.optimize(each, **options) for each in (split, whole)]
    assert [entry.name for entry in reports[0].converted] == [entry.name for entry in reports[1].converted]
    assert reports[0].bytes_after < min(reports[0].bytes_before, reports[1].bytes_after)
    with nb.trace() as calls:
        assert error(tiny.run(split, inputs), tiny.run(whole, inputs)) < 1e-5
    assert sum(call.op == "attention" for call in calls) == 2 * 2
    assert f"n={256 // dist.get_world_size()} k=128" in " ".join(call.problem for call in calls)
    assert error(split(**inputs).logits, tiny.run(whole, inputs)) < 1e-5  # with gradients on
    with pytest.raises(ValueError, match="save before sharding"):
        nb.save(split, folder)


def runs_under_diffusers_context_parallelism(make, split_attentions, other_attentions):
    from diffusers import ContextParallelConfig

    whole, inputs = make()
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
        assert (
            sum(call.op == "attention" for call in calls)
            == split_attentions * degrees["ring_degree"] + other_attentions
        )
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
    optimize_converts_the_shares_that_transformers_loaded(store.with_name("llama"))
    runs_under_diffusers_context_parallelism(tiny.flux, 2, 0)
    runs_under_diffusers_context_parallelism(tiny.wan, 1, 1)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_together_equal_one(ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # or transformers would want a GPU for each rank
    # Ranks fork from one server, so that the libraries are imported once.
    models = ["transformers.models.llama.modeling_llama", "diffusers.models.transformers.transformer_flux"]
    multiprocessing.set_forkserver_preload(["narrowbit", *models])
    torch.multiprocessing.start_processes(
        run_rank, (ranks, tmp_path / "store"), ranks, start_method="forkserver"
    )
