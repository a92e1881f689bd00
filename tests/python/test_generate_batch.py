"""transformers' continuous batching on our attention."""

import copy

import pytest
import tiny
import torch
import transformers
from capturing import graphs

import narrowbit as nb
from narrowbit.generate import batching

__all__ = ["graphs"]
pytestmark = pytest.mark.skipif(
    not hasattr(transformers, "ContinuousBatchingConfig"),
    reason="this version of transformers lacks the options",
)


@pytest.mark.parametrize(
    ("make", "capture"), [(tiny.llama, True), (tiny.qwen3, False), (tiny.gemma3, "auto")]
)
def test_each_request_gets_the_tokens_of_a_plain_pass(native, make, capture):
    model, _ = tiny.place(make(), native.device, native.dtype)
    twin = copy.deepcopy(model)
    nb.optimize(twin, input_format=None, capture=False)
    nb.optimize(model, input_format=None, capture=capture)
    prompts = [torch.randint(3, 96, (length,)).tolist() for length in (5, 40, 17)]
    texts = transformers.GenerationConfig(max_new_tokens=20, do_sample=True, top_k=0, eos_token_id=-1)
    # The long prompt comes in two parts, beside requests that decode.
    sizes = transformers.ContinuousBatchingConfig(
        block_size=16, num_blocks=32, max_batch_tokens=32, return_logprobs=True
    )
    with nb.trace() as calls:
        results = model.generate_batch(prompts, texts, sizes)
    assert len(results) == 3
    for prompt, result in zip(prompts, results.values(), strict=True):
        tokens = torch.tensor([prompt + result.generated_tokens], device=native.device)
        logits = tiny.run(twin, {"input_ids": tokens})[0, len(prompt) - 1 : -1].float()
        expected = logits.log_softmax(-1).gather(1, tokens[0, len(prompt) :, None])[:, 0]
        assert len(expected) == 20
        assert torch.allclose(torch.tensor(result.logprobs), expected.cpu(), atol=10 * native.tolerance)
    # transformers has no table of pages for a model with a sliding window.
    has_tables = make is not tiny.gemma3 and not batching._MODELS_UPDATE
    assert any("appends=1" in call.problem for call in calls) == has_tables
    assert model.generate(tokens, max_new_tokens=2, min_new_tokens=2).shape[1] == tokens.shape[1] + 2


def test_a_step_waits_for_its_inputs(cuda, monkeypatch):
    tensors = transformers.generation.continuous_batching.input_outputs.ContinuousBatchingIOs
    prepare = tensors.prepare_batch_tensors

    def on_a_busy_gpu(self, *args, **kwargs):
        prepare(self, *args, **kwargs)
        tokens = self.input_ids.clone()
        self.input_ids.zero_()
        torch.cuda._sleep(50_000_000)
        self.input_ids.copy_(tokens)

    def run():
        texts = transformers.GenerationConfig(max_new_tokens=4, eos_token_id=-1)
        sizes = transformers.ContinuousBatchingConfig(block_size=16, num_blocks=32, return_logprobs=True)
        return [result.logprobs for result in model.generate_batch([[5, 6, 7]], texts, sizes).values()]

    model, _ = tiny.place(tiny.llama(), cuda.device, cuda.dtype)
    nb.optimize(model, capture=False)
    expected = run()
    monkeypatch.setattr(tensors, "prepare_batch_tensors", on_a_busy_gpu)
    assert run() == expected
    assert len(expected[0]) == 4


@pytest.mark.skipif(batching._MODELS_UPDATE, reason="this version of transformers lacks the options")
def test_warming_up_reads_no_memory_that_was_never_written(monkeypatch):
    """On a GPU, sampling from a NaN is an assertion that ends the process."""
    runner, finite = transformers.generation.continuous_batching.model_runner.ModelRunner, []
    make, sample, empty = runner.__init__, runner._sample, torch.empty

    def as_with_cuda_graphs(self, *args, **kwargs):
        make(self, *args, **kwargs)
        self.pad_inputs = True

    def spoiled(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else tensor.new_ones(()) * 127)

    model, _ = tiny.llama()
    nb.optimize(model)
    monkeypatch.setattr(runner, "__init__", as_with_cuda_graphs)
    monkeypatch.setattr(
        runner, "_sample", lambda it, x, out: finite.append(x.isfinite().all()) or sample(it, x, out)
    )
    monkeypatch.setattr(torch, "empty", spoiled)
    texts = transformers.GenerationConfig(max_new_tokens=3, eos_token_id=-1)
    sizes = transformers.ContinuousBatchingConfig(block_size=16, num_blocks=32, max_batch_tokens=32)
    assert len(model.generate_batch([[5, 6, 7], [8] * 20, [9]], texts, sizes)) == 3
    assert len(finite) > 3
    assert all(finite)
