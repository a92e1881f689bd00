"""Runs each Python example as a user would, on small models."""

import runpy
import sys
from pathlib import Path

import pytest
import tiny
from PIL import Image

import narrowbit as nb

EXAMPLES = Path(__file__).parents[2] / "examples" / "python"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        with nb.trace() as calls:
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out, {call.op for call in calls}

    return run


def test_generate_text(run):
    text, ops = run("generate_text.py", "What is the capital of France?", "--tokens", 12)
    assert "Paris" in text
    assert {"linear", "attention"} <= ops


def test_timm_model(run, tmp_path):
    import timm

    model = timm.create_model("test_vit")
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    Image.radial_gradient("L").save(tmp_path / "image.png")
    text, ops = run("timm_model.py", tmp_path / "image.png", "--model", f"local-dir:{tmp_path}")
    assert "Likeliest classes" in text
    assert {"linear", "attention"} <= ops


def test_diffusers_pipeline(run, tmp_path):
    import diffusers
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2", model_max_length=16
    )
    sizes = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(
            block_out_channels=(4,), norm_num_groups=1, mid_block_add_attention=False, shift_factor=0.0
        ),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes)),
        tokenizer=tokenizer,
        text_encoder_2=transformers.T5EncoderModel(
            transformers.T5Config(vocab_size=len(tokenizer), d_model=32, num_layers=1, num_heads=1)
        ),
        tokenizer_2=tokenizer,
        transformer=tiny.flux()[0],
    ).save_pretrained(tmp_path)
    text, ops = run(
        "diffusers_pipeline.py",
        tmp_path,
        "a cat",
        "--steps=2",
        "--exact-steps=1",
        f"--output={tmp_path}/cat.png",
    )
    assert "not the denoiser" in text
    assert {"linear", "attention"} <= ops
    assert Image.open(tmp_path / "cat.png").size == (128, 128)


def test_tune_model(run, tmp_path):
    text, _ = run("tune_model.py", "--output", tmp_path / "table.json")
    assert text.count("  kept: ") + text.count("  improved: ") == 4
