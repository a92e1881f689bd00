"""`optimize`'s defaults on trained weights. The first run downloads three models."""

import quality


def test_gpt2_keeps_its_perplexity(native):
    subject = quality.gpt2(native.device, windows=1)
    assert abs(subject.optimized() / subject.expected - 1) < 0.03


def test_vit_keeps_its_logits(native):
    assert quality.vit(native.device).least_cosine() > 0.99


def test_minilm_keeps_its_embeddings(target):
    assert quality.minilm(target.device).least_cosine(backend=target.backend) > 0.99
