"""Blocks, and the layers that keep their precision, are found by where they stand."""

import diffusers
import pytest
import tiny
import torch
import torch.nn.functional as F
from measures import error
from torch import nn

import narrowbit as nb
from narrowbit.convert.blocks import find_blocks
from narrowbit.convert.roles import roles_in


def reasons(report):
    return {entry.name: entry.detail for entry in report.left}


def test_what_is_left_and_why():
    left = reasons(nb.optimize(tiny.flux()[0], skip=["*.ff_context"]))
    assert left["x_embedder"] == left["time_text_embed.timestep_embedder.linear_1"] == "input embedder"
    assert left["transformer_blocks.0.norm1.linear"] == left["norm_out.linear"] == "modulation"
    assert left["proj_out"] == "output head"
    assert left["transformer_blocks.0.ff_context.net.2"] == "named in skip"
    assert "single_transformer_blocks.0.proj_out" not in left


class Part(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)


def block():
    """Its names mislead."""
    return Part(
        a=nn.Sequential(nn.SiLU(), nn.Linear(32, 6 * 32)),
        embed=Part(x=nn.Linear(32, 96), y=nn.Linear(32, 32)),
        modulation=Part(x=nn.Linear(32, 128)),
        head=Part(x=nn.Linear(128, 32), y=nn.Linear(32, 32)),
    )


@pytest.mark.parametrize(
    "middle",
    [
        lambda: {"b": nn.ModuleList([block()])},
        lambda: {"b": nn.Sequential(block(), block())},
        lambda: {"b": nn.ModuleDict({"0": block(), "1": block()})},
        lambda: {"b1": block(), "b2": block()},
        lambda: {"b": block()},
    ],
)
def test_names_play_no_part(middle):
    model = Part(p=nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 32)), **middle(), q=nn.Linear(32, 8))
    expected = {"p.0": "input embedder", "p.1": "input embedder", "q": "output head"}
    blocks = [name for name, module in model.named_modules() if hasattr(module, "embed")]
    assert [found.name for found in find_blocks(model)] == blocks
    assert reasons(nb.optimize(model)) == expected | {f"{name}.a.1": "modulation" for name in blocks}


def test_a_chain_of_layers_has_no_blocks():
    model = nn.Sequential(nn.Linear(8, 8), Part(x=nn.Linear(8, 8), y=nn.Linear(8, 8)), nn.Linear(8, 8))
    assert nb.optimize(model).left == ()


def sdxl():
    return diffusers.UNet2DConditionModel(
        block_out_channels=(320, 640),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        use_linear_projection=True,
    )


# The classes of the blocks, and a part of the name of each layer within them that is left.
MODELS = {
    "sd3": (lambda: diffusers.SD3Transformer2DModel(num_layers=2), ["JointTransformerBlock"], ".norm1"),
    "wan": (lambda: diffusers.WanTransformer3DModel(num_layers=1), ["WanTransformerBlock"], None),
    "qwen": (
        lambda: diffusers.QwenImageTransformer2DModel(num_layers=1),
        ["QwenImageTransformerBlock"],
        "_mod",
    ),
    "z": (lambda: diffusers.ZImageTransformer2DModel(n_layers=1), ["ZImageTransformerBlock"], "adaLN"),
    "ltx2": (
        lambda: diffusers.LTX2VideoTransformer3DModel(num_layers=1),
        ["LTX2VideoTransformerBlock"],
        None,
    ),
    "sdxl": (sdxl, ["BasicTransformerBlock", "ResnetBlock2D"], "time_emb_proj"),
    "t5": (lambda: tiny.t5()[0], ["T5Block"], None),
    "vit": (lambda: tiny.vit()[0], ["Block"], None),
}


@pytest.mark.parametrize("name", MODELS)
def test_libraries_models(name):
    make, kinds, modulation = MODELS[name]
    with torch.device("meta"):
        model = make()
    blocks, roles = find_blocks(model), roles_in(model)
    assert sorted({type(found.module).__name__ for found in blocks}) == kinds
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            inside = any(path.startswith(f"{found.name}.") for found in blocks) or ".attentions." in path
            assert (layer in roles) == (not inside or str(modulation) in path), path


def test_include():
    model, inputs = tiny.flux()
    expected = tiny.run(model, inputs)
    left = reasons(nb.optimize(model, include=["*.norm1*", "proj_out"], skip="*.norm1_context"))
    assert not {"proj_out", "transformer_blocks.0.norm1.linear"} & left.keys()
    assert {"x_embedder", "transformer_blocks.0.norm1_context.linear"} <= left.keys()
    assert error(tiny.run(model, inputs), expected) < 0.02
    with pytest.warns(UserWarning, match="include has 'lm_head'"):
        nb.optimize(model, include="lm_head")


def test_a_tied_head_stays_tied_unless_it_is_included():
    model, inputs = tiny.gpt2()
    assert reasons(nb.optimize(model)) == {"lm_head": "output head"}
    assert model.lm_head.weight is model.transformer.wte.weight
    expected, table = tiny.run(model, inputs), model.transformer.wte.weight.clone()
    nb.optimize(model, include="lm_head")
    assert isinstance(model.lm_head, nb.QuantizedLinear)
    assert torch.equal(model.transformer.wte.weight, table)
    assert error(tiny.run(model, inputs), expected) < 0.02
    model.tie_weights()
    assert torch.equal(tiny.run(model, inputs), expected)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        x = x.to(self.a.weight.dtype) @ self.b.weight.T
        x = F.linear(self.a(x), weight=self.c.weight)
        return F.linear(x, self.d.weight[:]) if self.training else self.d(x)


@pytest.mark.parametrize("make", [tiny.mamba, lambda: (Reader().eval(), {"x": torch.randn(3, 32)})])
def test_a_layer_that_its_parent_reads_is_routed_or_left(make):
    model, inputs = make()
    expected, report = tiny.run(model, inputs), nb.optimize(model)
    assert sum("reads its weight" in entry.detail for entry in report.left) == 1
    with nb.trace() as calls:
        assert error(tiny.run(model, inputs), expected) < 0.03
    assert len(calls) == len(report.converted) == 3
