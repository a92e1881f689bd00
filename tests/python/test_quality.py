"""`optimize`'s defaults on trained weights. The first run downloads three models."""

import quality


def test_gpt2_keeps_its_predictions(native):
    subject = quality.language("openai-community/gpt2", windows=1)
    floats = subject.compare(subject.expected, subject.expected)
    ours, fp8 = (
        subject.measure(native.device, **quality.options_of(each)) for each in ("auto", "fp8_row/fp8_row")
    )
    assert abs(ours["perplexity"] / floats["perplexity"] - 1) < 0.03
    assert ours["KL"] < fp8["KL"]


def test_vit_keeps_its_logits(native):
    assert quality.vit().measure(native.device)["least cosine"] > 0.99


def test_minilm_keeps_its_embeddings(target):
    assert quality.minilm().measure(target.device, backend=target.backend)["least cosine"] > 0.99
