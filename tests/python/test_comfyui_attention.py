"""The hook for ComfyUI's attention. tests/comfyui has what needs ComfyUI itself."""

import copy

import pytest
import torch
from measures import error, exact_sdpa

import narrowbit as nb
from narrowbit.integrations.comfyui import NODE_CLASS_MAPPINGS


class ModelPatcher:
    def __init__(self):
        self.model_options = {"transformer_options": {}}

    def clone(self):
        return copy.deepcopy(self)


def hook(recipe):
    (patched,) = NODE_CLASS_MAPPINGS["NarrowbitAttention"]().patch(ModelPatcher(), recipe)
    return patched.model_options["transformer_options"]["optimized_attention_override"]


def split(flat):
    return flat.unflatten(2, (-1, 32)).transpose(1, 2)


def test_layouts_masks_scales_and_shared_heads():
    query, shared, mask = torch.randn(2, 9, 128), torch.randn(2, 7, 64), torch.randn(2, 9, 7)
    heads = split(query), split(shared), split(shared)
    expected, options = (
        exact_sdpa(*heads, mask[:, None], scale=0.3, enable_gqa=True),
        {"scale": 0.3, "enable_gqa": True},
    )
    flat = hook("exact")(None, query, shared, shared, 4, mask, **options)
    assert error(split(flat), expected) < 1e-5
    assert error(hook("exact")(None, *heads, 4, mask, None, True, True, **options), expected) < 1e-5


@pytest.mark.parametrize("options", [{"low_precision_attention": False}, {"attn_precision": torch.float32}])
def test_a_model_may_ask_for_full_precision(options):
    flat = torch.randn(1, 64, 64)
    expected = exact_sdpa(*[split(flat)] * 3)
    assert error(split(hook("fp8")(None, flat, flat, flat, 2, **options)), expected) < 1e-5
    assert error(split(hook("fp8")(None, flat, flat, flat, 2)), expected) > 1e-3


@pytest.mark.parametrize(("options", "training"), [({"window": 3}, False), ({}, True)])
def test_unknown_options_and_training_stay_comfyuis(options, training):
    flat = torch.randn(1, 8, 64, requires_grad=training)
    with nb.trace() as calls:
        passed = hook("auto")(lambda *_, **given: given, flat, flat, flat, 2, **options)
    assert not calls and options.items() <= passed.items()
