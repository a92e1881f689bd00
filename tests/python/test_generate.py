"""`generate`'s replayed steps: CUDA graphs on a GPU, and tapes on the CPU."""

import copy
import gc
import pickle
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import tiny
import torch
import transformers
from capturing import graphs
from measures import error

import narrowbit as nb
from narrowbit.generate import fixed_cache, shelf, start, steps
from narrowbit.generate.program import Program

__all__ = ["graphs"]
DETAILS = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None, "pad_token_id": 0}


@pytest.fixture(autouse=True)
def recordings(monkeypatch):
    """The programs that are recorded. The CPU runs ahead of the loop too, as a GPU does."""
    seen, record = [], Program.record
    monkeypatch.setattr(
        Program, "record", lambda self, model: seen.append(self.signature[1]) or record(self, model)
    )
    monkeypatch.setattr(steps, "_RUN_AHEAD", {"cpu", "cuda"})
    monkeypatch.setattr(shelf, "_STEPS_FOR_A_TAPE", 0)
    return seen


@pytest.fixture
def small_caches(monkeypatch):
    monkeypatch.setattr(start, "_ROUND_TO", 16)
    monkeypatch.setattr(fixed_cache, "_SHORT_REACH", 32)
    monkeypatch.setattr(fixed_cache, "_MIDDLE_REACH", 48)
    monkeypatch.setattr(shelf.Shelf, "spare_bytes", lambda *_: 0)


class Decoder:
    """An optimized model, and its twin that replays nothing. Inputs stay floats, so the two agree closely."""

    def __init__(self, target, make=tiny.llama, **options):
        self.model, _ = tiny.place(make(), target.device, target.dtype)
        self.twin, self.device = copy.deepcopy(self.model), target.device
        self.tolerance = 5 * target.tolerance
        self.report = nb.optimize(self.model, input_format=None, **options)
        nb.optimize(self.twin, capture=False, input_format=None)

    def prompt(self, length=12):
        """Two texts, of which the first is padded."""
        tokens = torch.randint(3, 96, (2, length), device=self.device)
        mask = torch.ones_like(tokens)
        mask[0, :3] = 0
        return tokens, mask

    def generate(self, tokens, mask, count=6, replayed=True, **options):
        """Checks each step's logits against one plain pass over the same tokens."""
        out = self.model.generate(tokens, attention_mask=mask, max_new_tokens=count, **DETAILS | options)
        count = len(out.logits)
        mask = torch.cat([mask, mask.new_ones(len(mask), count - 1)], 1)
        whole = {"input_ids": out.sequences[:, :-1], "attention_mask": mask}
        expected = tiny.run(self.twin, whole | {"position_ids": (mask.cumsum(1) - 1).clamp_min(0)})
        assert max(map(error, out.logits, expected[:, -count:].unbind(1))) < self.tolerance
        assert ("generate" in self.report.uncaptured) != replayed, self.report.uncaptured
        return out


def mixtral():
    return tiny._language("mixtral", **tiny._DECODER, num_local_experts=4)


@pytest.mark.parametrize(
    ("make", "attention"),
    [(tiny.llama, "auto"), (tiny.gemma2, "auto"), (tiny.gpt2, "auto"), (mixtral, "auto"), (tiny.llama, None)],
)
def test_steps_match_a_plain_pass_past_a_growth_of_the_cache(
    native, small_caches, recordings, make, attention
):
    decoder = Decoder(native, make, attention=attention)
    decoder.generate(*decoder.prompt(), 40, do_sample=True)
    assert recordings == ["paged" if attention else "dense"] * 3


def test_a_trained_model_matches_a_plain_pass_with_padding_and_past_a_growth(
    native, small_caches, recordings
):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    decoder = Decoder(native, lambda: (transformers.AutoModelForCausalLM.from_pretrained(name), {}))
    decoder.tolerance *= 4  # it has thirty layers
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    texts = ["The capital of France is", "Here is a short story about a cat. Once upon a time"]
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(native.device)
    out = decoder.generate(inputs.input_ids, inputs.attention_mask, 24)
    assert "Paris" in tokenizer.decode(out.sequences[0])
    assert recordings == ["paged"] * 2


@pytest.mark.parametrize("make", [tiny.qwen3, tiny.gemma3])
def test_a_captured_step_leaves_norms_and_rope_to_our_kernels(native, small_caches, graphs, make):
    decoder = Decoder(native, make, capture=True)
    decoder.generate(*decoder.prompt(), 40, do_sample=True)
    assert not decoder.report.uncaptured
    _, step = graphs  # the prompt's and the steps', which a larger cache does not change
    (write,) = step.graph.find_nodes(op="call_function", target=torch.ops.narrowbit.attention_step.default)
    assert None not in write.args[-10:]
    assert "cat" not in step.code
    # Gemma's other two norms follow their products.
    assert step.code.count("rsqrt(") == (2 if make is tiny.gemma3 else 0)


@pytest.mark.parametrize(("is_kept", "expected"), [(True, [32, 48, 64]), (False, [48, 64])])
def test_a_cache_that_is_not_kept_records_no_step_for_shorter_prompts(
    cuda, small_caches, monkeypatch, is_kept, expected
):
    reaches, record = [], Program.record
    monkeypatch.setattr(
        Program, "record", lambda it, model: reaches.extend(it.fixed.reaches) or record(it, model)
    )
    monkeypatch.setattr(shelf.Shelf, "may_keep", lambda *_: is_kept)
    decoder = Decoder(cuda)
    decoder.generate(*decoder.prompt(40), 16)
    assert reaches == expected


def test_new_prompts_record_nothing_and_a_chat_continues(native, recordings):
    decoder = Decoder(native)
    for length in (12, 17, 300, 9):
        tokens, mask = decoder.prompt(length)
        out = decoder.generate(tokens, mask)
    assert len(recordings) == 1
    cache = out.past_key_values
    assert (type(cache), cache.get_seq_length()) == (transformers.DynamicCache, 14)
    assert {type(layer) for layer in cache.layers} == {transformers.DynamicLayer}
    decoder.generate(*decoder.prompt())  # this must leave that cache alone
    tokens = torch.cat([out.sequences, tokens[:, :5]], 1)
    decoder.generate(tokens, torch.cat([mask, mask.new_ones(2, 11)], 1), past_key_values=cache)


@pytest.mark.parametrize(("make", "form"), [(tiny.llama, "paged"), (tiny.gemma2, "dense")])
def test_a_chat_continues_with_padding_between_its_turns(native, recordings, make, form):
    decoder = Decoder(native, make)
    (tokens, mask), (more, more_mask) = decoder.prompt(), decoder.prompt(5)
    out = decoder.generate(tokens, mask, 20)
    mask = torch.cat([mask, mask.new_ones(2, 20), more_mask], 1)
    decoder.generate(torch.cat([out.sequences, more], 1), mask, past_key_values=out.past_key_values)
    assert recordings == ["paged", form]


class Callbacks:
    """Notes all that a processor, a criterion and a streamer are shown."""

    def __init__(self, stop_at):
        self.seen, self.cache, self._stop_at = [], transformers.DynamicCache(), stop_at

    def process(self, tokens, scores):
        self.seen.append(("process", tokens.shape[1], self.cache.get_seq_length()))
        return scores

    def stop(self, tokens, _):
        if tokens.shape[1] % 3 == 0:
            self.seen.append(("keys", self.cache.layers[1].keys.shape))
        return torch.full((2,), tokens.shape[1] == self._stop_at, device=tokens.device)

    def put(self, tokens):
        self.seen.append(("stream", tokens.shape))

    def end(self):
        self.seen.append("end")


def test_an_early_stop_leaves_no_trace_of_the_step_that_ran_ahead(native):
    decoder, found = Decoder(native), []
    tokens, mask = decoder.prompt()
    for model in (decoder.model, decoder.twin):
        user = Callbacks(stop_at=20)
        options = {"logits_processor": [user.process], "stopping_criteria": [user.stop], "streamer": user}
        options |= {"past_key_values": user.cache, "do_sample": True, "top_k": 0, "max_new_tokens": 30}
        torch.manual_seed(1)
        out = model.generate(tokens, attention_mask=mask, **options, **DETAILS)
        found.append((out.sequences.tolist(), user.seen, torch.rand((), device=native.device), user.cache))
    ours, theirs = found
    assert ours[:3] == theirs[:3]
    assert error(ours[3].layers[1].values[:, :, 3:], theirs[3].layers[1].values[:, :, 3:]) < decoder.tolerance
    assert "generate" not in decoder.report.uncaptured


def test_a_model_that_prepares_other_inputs_gets_them(native):
    decoder = Decoder(native)
    tokens, mask = decoder.prompt()
    outs = []
    for model in (decoder.model, decoder.twin):

        def skipping(input_ids, prepare=model.prepare_inputs_for_generation, **kwargs):
            inputs = prepare(input_ids, **kwargs)
            return inputs | {"position_ids": inputs["position_ids"] + 9 * (input_ids.shape[1] > 15)}

        model.prepare_inputs_for_generation = skipping
        torch.manual_seed(1)
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": 8}
        outs.append(model.generate(tokens, attention_mask=mask, **options, **DETAILS).logits)
    assert max(map(error, *outs)) < decoder.tolerance
    assert "generate" not in decoder.report.uncaptured


def test_changes_take_effect_at_the_next_call(native, monkeypatch):
    decoder = Decoder(native)
    prompt = decoder.prompt()
    first = decoder.generate(*prompt)
    with torch.inference_mode():
        assert torch.equal(torch.stack(decoder.generate(*prompt).logits), torch.stack(first.logits))
    for model in (decoder.model, decoder.twin):
        norm = model.model.layers[1].post_attention_layernorm
        norm.weight.data = -5 * norm.weight.data
    assert error(decoder.generate(*prompt).logits[-1], first.logits[-1]) > 0.1
    for model in (decoder.model, decoder.twin):
        model.model.norm.variance_epsilon = 1.0
    decoder.generate(*prompt)
    monkeypatch.setattr(type(norm), "forward", lambda self, hidden: hidden * self.weight)
    decoder.generate(*prompt)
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


def test_a_seed_beams_an_assistant_and_a_static_cache_give_the_plain_tokens(native):
    decoder = Decoder(native)
    tokens, mask = (part[1:] for part in decoder.prompt())
    static = {"cache_implementation": "static", "disable_compile": True}
    chunks, assisted = {"prefill_chunk_size": 11}, {"assistant_model": Decoder(native).model}
    for options in ({"do_sample": True, "top_k": 0}, {"num_beams": 2}, static, chunks, assisted):
        outs = []
        for model in (decoder.model, decoder.twin):
            torch.manual_seed(1)
            outs.append(model.generate(tokens, attention_mask=mask, max_new_tokens=5, **DETAILS, **options))
        # In 16 bits, a rounding may choose between two tokens that are nearly as likely.
        if native.dtype == torch.float32 or "do_sample" in options:
            assert torch.equal(outs[0].sequences, outs[1].sequences)
        assert error(outs[0].logits[0], outs[1].logits[0]) < decoder.tolerance


class Scaled(torch.nn.Module):
    """A norm whose result depends on something that no replay repeats."""

    def __init__(self, norm, how):
        super().__init__()
        self.norm, self.how, self.calls = norm, how, 0

    def forward(self, hidden):
        if self.how == "counts":
            self.calls += 1
            return self.norm(hidden) * self.calls
        return self.norm(hidden) * (
            hidden[0, -1].tolist()[0] if self.how == "reads" else torch.rand_like(hidden)
        )


@pytest.mark.parametrize(("how", "reason"), [("reads", "waits"), ("counts", "changes"), ("draws", "random")])
def test_a_step_that_no_replay_repeats_is_not_recorded(native, recordings, how, reason):
    decoder, outs = Decoder(native), []
    tokens, mask = decoder.prompt()
    for model in (decoder.model, decoder.twin):
        model.model.norm = Scaled(model.model.norm, how)
        torch.manual_seed(1)
        options = {"max_new_tokens": 4, "do_sample": True, "top_k": 0}
        outs.append(torch.stack(model.generate(tokens, attention_mask=mask, **options, **DETAILS).logits))
    assert error(*outs) < 4 * decoder.tolerance
    assert reason in decoder.report.uncaptured["generate"]
    assert not recordings


GAIN, SEEN = 1.0, []


class Steered(torch.nn.Module):
    """A user's wrapper, which keeps its state wherever users do."""

    factor = 1.0

    def __init__(self, norm, steer):
        super().__init__()
        self.norm, self.steer, self.own = norm, steer, types.SimpleNamespace(gain=1.0)
        self.register_buffer("counts", torch.ones(1, device=norm.weight.device, dtype=norm.weight.dtype))
        self.register_buffer("unused", torch.eye(2).to_sparse())

    def forward(self, hidden):
        return self.steer(self, self.norm(hidden))


def test_what_a_users_code_reads_may_change(native, recordings, monkeypatch):
    decoder, local = Decoder(native), 1.0
    for model in (decoder.model, decoder.twin):
        model.model.norm = Steered(model.model.norm, lambda it, x: x * GAIN * local * it.factor * it.own.gain)
    prompt = decoder.prompt()
    decoder.generate(*prompt)
    monkeypatch.setitem(globals(), "SEEN", [0])  # which it does not read
    decoder.generate(*prompt)
    assert len(recordings) == 1
    local = 2.0
    decoder.generate(*prompt)
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    decoder.generate(*prompt)
    monkeypatch.setattr(Steered, "factor", 2.0)
    decoder.generate(*prompt)
    for model in (decoder.model, decoder.twin):
        model.model.norm.own.gain = 2.0
    decoder.generate(*prompt)

    def silence(so_far, scores):
        nonlocal local
        local = float(so_far.shape[1] < 15)
        return scores

    out = decoder.model.generate(prompt[0], max_new_tokens=6, logits_processor=[silence], **DETAILS)
    assert [bool(logits.any()) for logits in out.logits] == [True] * 4 + [False] * 2


@pytest.mark.parametrize("steer", [lambda _, x: SEEN.append(1) or x, lambda it, x: x * it.counts.add_(1)])
def test_what_a_users_code_writes_is_written_once_a_step(native, monkeypatch, steer):
    monkeypatch.setitem(globals(), "SEEN", [])
    decoder = Decoder(native)
    norm = decoder.model.model.norm = Steered(decoder.model.model.norm, steer)
    decoder.model.generate(decoder.prompt()[0], max_new_tokens=6, **DETAILS)
    assert len(SEEN) + norm.counts.item() - 1 == 6


def sampled(model, **inputs):
    torch.manual_seed(1)
    return torch.stack(model.generate(**inputs, max_new_tokens=5, do_sample=True, top_k=0, **DETAILS).logits)


def test_dropout_in_attention_follows_the_seed():
    model, inputs = tiny.llama(attention_dropout=0.3)
    nb.optimize(model.train(), capture=False)
    expected = sampled(model, **inputs)
    nb.optimize(model)
    assert torch.equal(sampled(model, **inputs), expected)


def test_adapters_are_switched_between_calls(native):
    decoder, found = Decoder(native), []
    tokens, mask = decoder.prompt()
    for model in (decoder.model, decoder.twin):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, lora_alpha=32, target_modules=["down_proj"], init_lora_weights=False)
        adapted = peft.get_peft_model(model, config)
        adapted.add_adapter("other", config)
        logits = [sampled(adapted.eval(), input_ids=tokens, attention_mask=mask)]
        adapted.set_adapter("other")
        logits.append(sampled(adapted, input_ids=tokens, attention_mask=mask))
        with adapted.disable_adapter():
            found.append([*logits, sampled(adapted, input_ids=tokens, attention_mask=mask)])
    assert max(map(error, *found)) < decoder.tolerance
    assert "generate" not in decoder.report.uncaptured


def qwen2_vl():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
    config = transformers.Qwen2VLConfig(
        text_config=tiny._DECODER | {"vocab_size": 96, "rope_parameters": rope, "initializer_range": 0.08},
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 128, "num_heads": 1, "patch_size": 2},
        image_token_id=95, video_token_id=94, vision_start_token_id=93,
    )  # fmt: skip
    return transformers.Qwen2VLForConditionalGeneration(config).eval(), {}


@tiny.needs("qwen3_5")  # before that, its steps made their own positions on the host
def test_steps_after_an_image_have_its_positions(native):
    decoder = Decoder(native, qwen2_vl)
    for side in (4, 6):
        tokens = torch.tensor([[5, 93, *[95] * (side // 2) ** 2, 7, 8]], device=native.device)
        inputs = {"input_ids": tokens, "mm_token_type_ids": (tokens == 95).long()}
        inputs |= {
            "pixel_values": native.normal(side**2, 24),
            "image_grid_thw": tokens.new([[1, side, side]]),
        }
        assert error(sampled(decoder.model, **inputs), sampled(decoder.twin, **inputs)) < decoder.tolerance
        assert "generate" not in decoder.report.uncaptured


def test_the_cpu_records_only_once_that_repays(monkeypatch, recordings):
    monkeypatch.setattr(shelf, "_STEPS_FOR_A_TAPE", 8)
    decoder = Decoder(types.SimpleNamespace(device="cpu", dtype=torch.float32, tolerance=1e-4))
    tokens, mask = decoder.prompt()
    decoder.generate(tokens, mask, replayed=False)
    assert not recordings
    decoder.generate(tokens, mask)  # from its third step
    decoder.generate(tokens, mask, 2)
    decoder.generate(tokens[:1], mask[:1], 2, replayed=False)
    assert len(recordings) == 1


def test_a_block_that_picks_another_layer_of_the_cache_gets_it(native):
    class Reversed(torch.nn.Module):
        def __init__(self, number):
            super().__init__()
            self.layer_idx, self.slot = number, 1 - number
            self.keys, self.values = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)

        def forward(self, x, cache):
            return sum(cache.update(self.keys(x), self.values(x), self.slot)).mean(2, keepdim=True)

    blocks = torch.nn.ModuleList(map(Reversed, range(2))).to(native.device, native.dtype)
    report, cache = nb.optimize(blocks, capture=True), transformers.DynamicCache()
    x = native.normal(1, 1, 4, 64)
    with torch.no_grad():
        for block in blocks:
            block(x, cache)
            assert torch.equal(cache.layers[block.slot].keys, block.keys(x))
    assert len(report.uncaptured) == 2


def test_a_block_that_is_renumbered_apart_from_its_modules_gets_its_new_layer(native):
    class Numbered(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.keys = torch.nn.Linear(64, 64)

        def forward(self, x, cache):
            return sum(cache.update(self.keys(x), x, self.layer_idx))

    blocks = torch.nn.ModuleList([Numbered(), Numbered()]).to(native.device, native.dtype)
    for block in blocks:
        block.inner = torch.nn.Identity()
        block.layer_idx = block.inner.layer_idx = 0
    report, cache = nb.optimize(blocks, capture=True), transformers.DynamicCache()
    blocks[0].layer_idx, x = 1, native.normal(1, 1, 4, 64)
    with torch.no_grad():
        blocks[0](x, cache)
    assert torch.equal(cache.layers[1].values, x) and cache.get_seq_length(0) == 0
    assert report.uncaptured["0"].startswith("it does not use the layer")


@pytest.mark.parametrize("by", ["sum", "argument"])
def test_a_block_that_is_called_again_for_another_layer_of_the_cache_gets_it(native, by):
    class Looped(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer_idx, self.keys = 0, torch.nn.Linear(64, 64)

        def forward(self, x, cache, turn):
            keys = self.keys(x)
            keys, values = cache.update(keys, keys, turn if by == "argument" else self.layer_idx + turn)
            return torch.nn.functional.scaled_dot_product_attention(x, keys, values, x[..., :4])

    blocks = torch.nn.ModuleList([Looped(), Looped()]).to(native.device, native.dtype)
    twin = copy.deepcopy(blocks)
    report = nb.optimize(blocks, capture=True)
    nb.optimize(twin, capture=False)
    caches = transformers.DynamicCache(), transformers.DynamicCache()
    with torch.no_grad():
        for turn in range(3):
            x = native.normal(1, 1, 4, 64)
            assert error(blocks[0](x, caches[0], turn), twin[0](x, caches[1], turn)) < native.tolerance
            assert ("layer_idx" in report.uncaptured.get("0", "")) == (turn > 0)
    assert [layer.keys.shape[2] for layer in caches[0].layers] == [4, 4, 4]


@pytest.mark.parametrize("capture", ["auto", False])
def test_an_fp8_cache_is_used_and_is_close(native, small_caches, monkeypatch, capture):
    types, write = set(), fixed_cache._RowLayer.write
    monkeypatch.setattr(
        fixed_cache._RowLayer,
        "write",
        lambda it, *args: types.add(it.narrowbit_pages.keys.dtype) or write(it, *args),
    )
    decoder = Decoder(native, tiny.gemma2, kv_cache="fp8", capture=capture)
    decoder.tolerance = 0.05
    tokens, mask = decoder.prompt()
    out = decoder.generate(tokens, mask, 30, do_sample=True)
    mask = torch.cat([mask, mask.new_ones(2, 30)], 1)
    decoder.generate(out.sequences, mask, past_key_values=out.past_key_values)
    assert types == {torch.float8_e4m3fn}
    with nb.trace() as calls, decoder.model.model.norm.register_forward_hook(lambda *_: None):
        decoder.model.generate(tokens, max_new_tokens=2, **DETAILS)
    assert any("e4m3" in call.problem or "fp8" in call.problem for call in calls)


def test_a_call_that_cannot_keep_an_fp8_cache_is_refused(native):
    decoder = Decoder(native, tiny.gemma2, kv_cache="fp8")
    tokens, mask = decoder.prompt()
    others = {"num_beams": 2}, {"use_cache": False}, {"attention_mask": mask.flip(1)}
    for options in others:
        options = {"attention_mask": mask, "max_new_tokens": 3} | DETAILS | options
        with pytest.raises(nb.UnsupportedError, match="kv_cache is 'fp8', which this call cannot keep"):
            decoder.model.generate(tokens, **options)
        assert decoder.model.generate(tokens, kv_cache=None, **options).sequences.shape == (2, 15)
    with pytest.raises(nb.UnsupportedError, match="continuous batching"):
        decoder.model.init_continuous_batching()


def test_a_cache_that_cannot_be_had_is_refused():
    with pytest.raises(ValueError, match="kv_cache is 'int4'; expected one of None, 'fp8'"):
        nb.optimize(tiny.llama()[0], kv_cache="int4")
    with pytest.raises(ValueError, match="attention is None"):
        nb.optimize(tiny.llama()[0], kv_cache="fp8", attention=None)
    with pytest.raises(nb.UnsupportedError, match="no decoder"):
        nb.optimize(torch.nn.Sequential(torch.nn.Linear(64, 64)), kv_cache="fp8")


@pytest.mark.parametrize("failure", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_failure_leaves_the_model_and_the_cache_usable(native, failure):
    decoder, cache, kept = Decoder(native), transformers.DynamicCache(), []
    tokens, mask = decoder.prompt()

    def fail(so_far, _):
        kept[:] = [so_far]
        if so_far.shape[1] == 16:
            raise failure
        return False

    with pytest.raises(failure):
        decoder.generate(tokens, mask, 9, stopping_criteria=[fail], past_key_values=cache)
    decoder.generate(tokens, mask)
    decoder.generate(kept[0], torch.cat([mask, mask.new_ones(2, 4)], 1), past_key_values=copy.deepcopy(cache))


def test_without_memory_for_room_the_steps_run_one_by_one(native, monkeypatch):
    decoder, room, made = Decoder(native), fixed_cache._room, []

    def only_one_layer(*args):
        if len(made) == 2:
            raise torch.OutOfMemoryError
        return made.append(1) or room(*args)

    monkeypatch.setattr(fixed_cache, "_room", only_one_layer)
    decoder.generate(*decoder.prompt(), replayed=False)
    assert "no memory" in decoder.report.uncaptured["generate"]


def test_threads_generate_their_own_texts(native):
    decoder = Decoder(native)
    prompts = [decoder.prompt() for _ in range(6)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda prompt: decoder.generate(*prompt, 20, do_sample=True), prompts))


def test_programs_are_few_and_go_with_the_model(native, monkeypatch):
    decoder, programs, make = Decoder(native), weakref.WeakSet(), Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda it, *args: programs.add(it) or make(it, *args))
    tokens, mask = decoder.prompt()
    for batch in range(2, shelf.MOST_PROGRAMS + 4):
        decoder.generate(tokens[:1].expand(batch, -1), mask[:1].expand(batch, -1), 3)
    assert len(programs) == shelf.MOST_PROGRAMS
    weight = weakref.ref(decoder.model.lm_head.weight)
    decoder.model = pickle.loads(pickle.dumps(copy.deepcopy(decoder.model)))
    gc.collect()
    assert (weight(), len(programs)) == (None, 0)
    decoder.generate(tokens, mask)


def test_generating_again_takes_no_more_memory_and_a_model_that_leaves_takes_it_all(cuda):
    decoder, reserved = Decoder(cuda), []
    prompt = decoder.prompt()
    for _ in range(6):
        decoder.generate(*prompt)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[2]
    program = weakref.ref(decoder.model.generate.args[1].programs[0])
    decoder.model.cpu()
    assert program() is None
