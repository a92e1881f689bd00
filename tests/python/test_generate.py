"""Caches in captured blocks, and `generate`'s replayed steps. The CPU runs the same steps, unrecorded."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
import transformers
from capturing import graphs, recordings
from measures import error

import narrowbit as nb
from narrowbit.generate import fixed_cache

__all__ = ["graphs", "recordings"]
DETAILS = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None, "pad_token_id": 0}


class Decoder:
    """A captured model, and its uncaptured twin. Inputs stay floats, so that the two agree closely."""

    def __init__(self, target, make=tiny.llama):
        self.model, _ = tiny.place(make(), target.device, target.dtype)
        self.twin, self.device, self.tolerance = (
            copy.deepcopy(self.model),
            target.device,
            5 * target.tolerance,
        )
        self.report = nb.optimize(self.model, capture=True, input_format=None)
        nb.optimize(self.twin, capture=False, input_format=None)

    def prompt(self, length=12):
        """Two texts, of which the first is padded."""
        tokens = torch.randint(3, 96, (2, length), device=self.device)
        mask = torch.ones_like(tokens)
        mask[0, :3] = 0
        return tokens, mask

    def generate(self, tokens, mask, count=6, replayed=True, **options):
        """Checks each step's logits against one plain pass over the same tokens."""
        out = self.model.generate(tokens, attention_mask=mask, max_new_tokens=count, **DETAILS, **options)
        mask = torch.cat([mask, mask.new_ones(len(mask), count - 1)], 1)
        whole = {"input_ids": out.sequences[:, :-1], "attention_mask": mask}
        expected = tiny.run(self.twin, whole | {"position_ids": (mask.cumsum(1) - 1).clamp_min(0)})
        assert max(map(error, out.logits, expected[:, -count:].unbind(1))) < self.tolerance
        assert bool(self.report.uncaptured) != replayed, self.report.uncaptured
        return out


@pytest.mark.parametrize("make", [tiny.llama, tiny.gemma2, tiny.gpt2])
def test_steps_match_a_plain_pass_past_a_growth_of_the_cache(native, graphs, recordings, monkeypatch, make):
    monkeypatch.setattr(fixed_cache, "_MOST_STEPS", 0)
    decoder = Decoder(native, make)
    decoder.generate(*decoder.prompt(), 40, do_sample=True)
    assert len(recordings) == (3 if native.device == "cuda" else 0)
    # The prompt and the steps. Gemma's two kinds of layer differ.
    assert len(graphs) <= (4 if make is tiny.gemma2 else 2)


def test_new_lengths_stop_causing_captures_and_a_chat_continues(native, graphs):
    decoder = Decoder(native)
    for length in (12, 17, 9, 30):
        tokens, mask = decoder.prompt(length)
        out = decoder.generate(tokens, mask)
    assert len(graphs) == 3
    cache = out.past_key_values
    assert (type(cache), cache.get_seq_length()) == (transformers.DynamicCache, 35)
    tokens = torch.cat([out.sequences, tokens[:, :5]], 1)
    decoder.generate(tokens, torch.cat([mask, mask.new_ones(2, 11)], 1), past_key_values=cache)


def test_changes_take_effect_at_the_next_call(native):
    decoder = Decoder(native)
    prompt = decoder.prompt()
    first = decoder.generate(*prompt)
    assert torch.equal(torch.stack(decoder.generate(*prompt).logits), torch.stack(first.logits))
    for model in (decoder.model, decoder.twin):
        norm = model.model.layers[1].post_attention_layernorm
        norm.weight.data = -5 * norm.weight.data
    assert error(decoder.generate(*prompt).logits[-1], first.logits[-1]) > 0.1
    calls = []
    with decoder.model.model.norm.register_forward_hook(lambda *_: calls.append(1)):
        decoder.generate(*prompt, replayed=False)
    assert len(calls) == 6
    with nb.trace() as traced:
        decoder.model.generate(prompt[0], attention_mask=prompt[1], max_new_tokens=6, **DETAILS)
    assert [call.op for call in traced].count("attention") == 2 * 6


@pytest.mark.parametrize("change", ["attribute", "data", "hook"])
def test_a_change_between_two_steps_takes_effect(native, change):
    decoder = Decoder(native)
    tokens, mask = decoder.prompt()
    norm = decoder.model.model.norm

    def silence_after_four(so_far, scores):
        if so_far.shape[1] == tokens.shape[1] + 3:
            if change == "attribute":
                norm.variance_epsilon = float("inf")
            elif change == "data":
                norm.weight.data = norm.weight.data * 0
            else:
                norm.register_forward_hook(lambda _, __, out: out * 0)
        return scores

    options = {"attention_mask": mask, "max_new_tokens": 6, "logits_processor": [silence_after_four]}
    out = decoder.model.generate(tokens, **options, **DETAILS)
    assert [bool(logits.any()) for logits in out.logits] == [True] * 4 + [False] * 2
    assert "changed" in decoder.report.uncaptured["generate"]
    assert out.past_key_values.get_seq_length() == tokens.shape[1] + 5


def test_a_seed_beams_and_a_static_cache_give_the_uncaptured_tokens(native):
    decoder = Decoder(native)
    tokens, mask = decoder.prompt()
    static = {"cache_implementation": "static", "disable_compile": True}
    for options in ({"do_sample": True, "top_k": 0}, {"num_beams": 2}, static):
        outs = []
        for model in (decoder.model, decoder.twin):
            torch.manual_seed(1)
            outs.append(model.generate(tokens, attention_mask=mask, max_new_tokens=5, **DETAILS, **options))
        # In 16 bits, a rounding may choose between two tokens that are nearly as likely.
        if native.dtype == torch.float32 or "do_sample" in options:
            assert torch.equal(outs[0].sequences, outs[1].sequences)
        assert error(outs[0].logits[0], outs[1].logits[0]) < decoder.tolerance


def test_a_step_that_reads_a_value_is_not_recorded(native, recordings):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    decoder = Decoder(native, lambda: tiny.llama(rope_parameters=rope))
    decoder.generate(*decoder.prompt(), replayed=False)
    assert "waits for the host" in decoder.report.uncaptured["generate"]
    assert not recordings


def test_a_block_that_picks_another_layer_of_the_cache_gets_it(native):
    class Reversed(torch.nn.Module):
        def __init__(self, number):
            super().__init__()
            self.layer_idx, self.slot = number, 1 - number
            self.keys, self.values = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)

        def forward(self, x, cache):
            return sum(cache.update(self.keys(x), self.values(x), self.slot)).mean(2, keepdim=True)

    blocks = torch.nn.ModuleList(map(Reversed, range(2))).to(native.device, native.dtype)
    report, cache, x = (
        nb.optimize(blocks, capture=True),
        transformers.DynamicCache(),
        native.normal(1, 1, 4, 64),
    )
    with torch.no_grad():
        for block in blocks:
            block(x, cache)
            assert torch.equal(cache.layers[block.slot].keys, block.keys(x))
    assert len(report.uncaptured) == 2


def test_threads_generate_their_own_texts(native):
    decoder = Decoder(native)
    prompts = [decoder.prompt() for _ in range(4)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda prompt: decoder.generate(*prompt, 20, do_sample=True), prompts))


def test_a_model_that_has_generated_is_copied_pickled_and_freed(native):
    decoder = Decoder(native)
    prompt = decoder.prompt()
    decoder.generate(*prompt)
    weight = weakref.ref(decoder.model.lm_head.weight)
    decoder.model = pickle.loads(pickle.dumps(copy.deepcopy(decoder.model)))
    gc.collect()
    assert weight() is None
    decoder.generate(*prompt)


def test_generating_again_takes_no_more_memory(cuda):
    decoder, reserved = Decoder(cuda), []
    prompt = decoder.prompt()
    for _ in range(6):
        decoder.generate(*prompt)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[2]
