"""The node pack on ComfyUI's own models, patcher and sampler. Run with ComfyUI's folder in PYTHONPATH."""

import json

import pytest
import safetensors.torch
import torch
from comfy.cli_args import args

args.cpu = not torch.cuda.is_available()

import comfy.lora  # noqa: E402
import comfy.ops  # noqa: E402
import comfy.sample  # noqa: E402
import comfy.sd  # noqa: E402
import folder_paths  # noqa: E402
from comfy.ldm.flux.model import Flux  # noqa: E402
from comfy.ldm.wan.model import WanModel  # noqa: E402

import narrowbit as nb  # noqa: E402
from narrowbit.integrations.comfyui import NODE_CLASS_MAPPINGS  # noqa: E402

WIDTH, LAYERS = 256, 10
QKV = "double_blocks.0.img_attn.qkv"


@pytest.fixture(autouse=True)
def _as_comfyui_runs_nodes():
    torch.manual_seed(0)
    with torch.inference_mode():
        yield


@pytest.fixture
def state():
    model = Flux(
        in_channels=16, out_channels=16, vec_in_dim=768, context_in_dim=64, hidden_size=WIDTH, mlp_ratio=4.0,
        num_heads=2, depth=1, depth_single_blocks=1, axes_dim=[16, 56, 56], theta=10000, patch_size=2,
        qkv_bias=True, guidance_embed=False, txt_ids_dims=[], operations=comfy.ops.disable_weight_init,
    )  # fmt: skip
    return drawn(model)


def drawn(model):
    shapes = {name: each.shape for name, each in model.state_dict().items()}
    return {
        name: (
            torch.randn(shape) / shape[1:].numel() ** 0.5 / (16 if len(shape) == 1 else 1) + ("norm" in name)
        ).bfloat16()
        for name, shape in shapes.items()
    }


@pytest.fixture
def load(tmp_path):
    """Gives ComfyUI's own model of these tensors, and ours."""

    def both(state):
        folder_paths.add_model_folder_path("diffusion_models", str(tmp_path), is_default=True)
        safetensors.torch.save_file(state, path := tmp_path / "model.safetensors")
        node = NODE_CLASS_MAPPINGS["NarrowbitLoader"]
        assert path.name in node.INPUT_TYPES()["required"]["unet_name"][0]
        return comfy.sd.load_diffusion_model(str(path)), node().load(path.name, "auto")[0]

    return both


def run(patcher, memory=1e32):
    """The output, and how many layers and attention calls ran on narrowbit."""
    draw, device = torch.Generator().manual_seed(0), patcher.load_device
    latent, text, pooled = (
        torch.randn(shape, generator=draw) for shape in ((1, 16, 16, 16), (1, 8, 64), (1, 768))
    )
    dtype = patcher.model.get_dtype_inference()
    latent, step, text, pooled = (
        each.to(device, dtype) for each in (latent, torch.tensor([0.5]), text, pooled)
    )
    patcher.partially_load(device, memory)
    with nb.trace() as calls:
        options = dict(patcher.model_options["transformer_options"])
        out = patcher.model.diffusion_model(latent, step, text, y=pooled, transformer_options=options)
    patcher.detach()
    return out.float(), *(sum(call.op == op for call in calls) for op in ("linear", "attention"))


def error(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


def with_lora(patcher, size):
    draw = torch.Generator().manual_seed(1)
    up, down = (
        torch.randn(3 * WIDTH, 4, generator=draw) * size / 2,
        torch.randn(4, WIDTH, generator=draw) / 16,
    )
    lora = {f"diffusion_model.{QKV}.lora_up.weight": up, f"diffusion_model.{QKV}.lora_down.weight": down}
    return comfy.sd.load_lora_for_models(patcher, None, lora, 1.0, 0.0)[0], up @ down


@pytest.mark.parametrize("memory", [1e32, 2e6], ids=["loaded", "offloaded"])
def test_blocks_run_on_narrowbit_with_and_without_a_lora(state, load, memory):
    theirs, ours = load(state)
    assert ours.model_size() < 0.85 * theirs.model_size()
    plain, *calls = run(ours, memory)
    assert calls == [LAYERS, 2]
    assert error(plain, run(theirs)[0]) < 0.02
    expected = run(with_lora(theirs, 2.0)[0])[0]
    assert error(run(with_lora(ours, 2.0)[0], memory)[0], expected) < 0.02 < error(plain, expected) / 2
    assert torch.equal(run(ours, memory)[0], plain)


@pytest.mark.parametrize("kind", ["flux", "wan"])
def test_the_sampler_gives_what_it_gives_without_narrowbit(kind, state, load):
    noise, text = (
        torch.randn(1, 16, 16, 16),
        [[torch.randn(1, 8, 64), {"pooled_output": torch.randn(1, 768)}]],
    )
    if kind == "wan":
        sizes = {"dim": WIDTH, "ffn_dim": 2 * WIDTH, "num_heads": 2, "num_layers": 2}
        state = drawn(WanModel(**sizes, operations=comfy.ops.disable_weight_init))
        noise, text = torch.randn(1, 16, 2, 8, 8), [[torch.randn(1, 8, 4096), {}]]
    theirs, ours = load(state)
    with nb.trace() as calls:
        found, wanted = (
            comfy.sample.sample(
                model, noise, 2, 1.0, "euler", "simple", text, text, 0 * noise, disable_pbar=True
            )
            for model in (ours, theirs)
        )
    counts = [sum(call.op == op for call in calls) // 2 for op in ("linear", "attention")]
    assert counts == ([20, 4] if kind == "wan" else [LAYERS, 2])
    assert error(found, wanted) < 0.02


def test_a_weak_lora_outlasts_the_rounding(state, load):
    _, ours = load(state)
    before = ours.model.diffusion_model.get_submodule(QKV).weight.dequantize().float()
    patched, change = with_lora(ours, 0.003)
    patched.partially_load(ours.load_device, 1e32)
    after = ours.model.diffusion_model.get_submodule(QKV).weight.dequantize().float().cpu()
    assert 0.9 < ((after - before) * change).sum() / change.square().sum() < 1.1


def test_a_file_in_fp8_runs_the_layers_that_it_has_quantized(state, load):
    note = torch.tensor(list(json.dumps({"format": "float8_e4m3fn"}).encode()), dtype=torch.uint8)
    codes = nb.quantize(state[f"{QKV}.weight"], "fp8_tensor")
    parts = {"weight": codes.data, "weight_scale": codes.scales.reshape(()), "comfy_quant": note}
    theirs, ours = load(state | {f"{QKV}.{name}": each for name, each in parts.items()})
    out, layers, _ = run(ours)
    assert layers == 1 and error(out, run(theirs)[0]) < 0.02


def test_a_file_that_is_only_cast_to_fp8(state, load):
    theirs, ours = load({name: each.to(torch.float8_e4m3fn) for name, each in state.items()})
    out, layers, _ = run(ours)
    assert layers == LAYERS and error(out, run(theirs)[0]) < 0.02


def test_what_comfyui_saves_loads_again(state, load, tmp_path):
    _, ours = load(state)
    expected = run(ours)[0]
    comfy.sd.save_checkpoint(str(tmp_path / "saved.safetensors"), ours)
    (again,) = NODE_CLASS_MAPPINGS["NarrowbitLoader"]().load("saved.safetensors", "auto")
    out, layers, _ = run(again)
    assert layers == LAYERS and error(out, expected) < 0.01
