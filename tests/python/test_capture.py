"""Captured blocks: each is compared with the same model, optimized with `capture=False`."""

import contextlib
import copy
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
import torch.nn.functional as F
from capturing import REAL_GENERATE, graphs, recordings
from conftest import TARGETS
from measures import error
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import narrowbit as nb
from narrowbit.graph import backend, capture, stacking, variant
from narrowbit.graph.passes.nodes import writes_inputs
from narrowbit.graph.recorder import Recorder

__all__ = ["graphs", "recordings"]
WIDTH = 128
# A rounding that moves can change an input's code by one step.
CLOSE = 0.02
GAIN = 1.0


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.ask, self.offer, self.give, self.join = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        parts = (2 * f(x).unflatten(-1, (2, -1)).transpose(1, 2) for f in (self.ask, self.offer, self.give))
        return self.join(F.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2))


class Storey(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.mixer = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), Mixer()
        self.widen, self.bend, self.narrow = nn.Linear(WIDTH, 256), nn.GELU(), nn.Linear(256, WIDTH)
        self.strength = 1.0

    def forward(self, x):
        x = x + self.mixer(self.first(x)) * self.strength * GAIN
        return x + self.narrow(self.bend(self.widen(self.second(x))))


class Tower(nn.Module):
    def __init__(self, storey=Storey):
        super().__init__()
        self.storeys = nn.ModuleList(storey() for _ in range(3))

    def forward(self, x):
        for storey in self.storeys:
            x = storey(x)
        return x


class Pair:
    """A captured model, and its uncaptured twin."""

    repeats = 3

    def __init__(self, target, made=None, **options):
        made = made or (Tower().eval(), {"x": torch.randn(2, 24, WIDTH)})
        self.model, self.inputs = tiny.place(made, target.device, target.dtype)
        self.twin = copy.deepcopy(self.model)
        self.report = nb.optimize(self.model, capture=True, **options)
        nb.optimize(self.twin, capture=False, **options)

    def check(self, captured=True, **inputs):
        output, expected = (tiny.run(model, self.inputs | inputs) for model in (self.model, self.twin))
        # A GPU goes on to record the blocks, and to replay them.
        for _ in range(self.repeats if output.is_cuda else 0):
            assert torch.equal(tiny.run(self.model, self.inputs | inputs), output)
            torch.cuda.synchronize()
        assert output.dtype == expected.dtype
        assert error(output, expected) < CLOSE
        assert bool(self.report.uncaptured) != captured, self.report.uncaptured
        return output

    def change(self, how, captured=True):
        """Makes a change that matters to both, after both have run."""
        before = self.check()
        for model in (self.model, self.twin):
            torch.manual_seed(1)
            with torch.no_grad():
                how(model)
        assert error(self.check(captured), before) > 3 * CLOSE

    @property
    def reasons(self):
        return " ".join(self.report.uncaptured.values())


def test_one_graph_serves_every_block_with_the_same_bits_at_every_call(native, graphs):
    pair = Pair(native)
    first = pair.check()
    kept = first.clone()
    pair.check(x=pair.inputs["x"].flip(1))
    assert len(graphs) == 1
    assert torch.equal(first, kept)
    pair.check(x=native.normal(2, 40, WIDTH))
    assert torch.equal(pair.check(), kept)


def test_inductors_code_skips_the_dispatcher_and_is_traced(native, monkeypatch):
    monkeypatch.setattr(backend, "generate", REAL_GENERATE)
    pair = Pair(native)
    first = pair.check()
    with (
        nb.trace() as calls,
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as seen,
    ):
        assert torch.equal(tiny.run(pair.model, pair.inputs), first)
    assert [call.op for call in calls].count("attention") == 3
    names = [event.name for event in seen.events()]
    assert sum("CompiledFxGraph" in name for name in names) == 3
    assert not [name for name in names if name.startswith("narrowbit::")]


@pytest.mark.parametrize("make", [tiny.flux, tiny.sd3, tiny.wan, tiny.vit])
def test_libraries_models_are_captured(native, graphs, make):
    Pair(native, make()).check()
    assert 1 <= len(graphs) <= 2


def _load_other_weights(model):
    model.load_state_dict(Tower().state_dict())


def _swap_data(model):
    norm = model.storeys[1].second
    norm.weight.data = norm.weight.data * 5


LATE_CHANGES = {
    "attribute": lambda model: setattr(model.storeys[1], "strength", -1.0),
    "module": lambda model: setattr(model.storeys[2], "bend", nn.Tanh()),
    "class": lambda model: setattr(model.storeys[2].bend, "__class__", nn.Sigmoid),
    "weight in place": lambda model: model.storeys[0].first.weight.mul_(-1),
    "data": _swap_data,
    "bias": lambda model: setattr(model.storeys[1].narrow, "bias", model.storeys[0].first.weight),
    "low-rank change": lambda model: model.storeys[1].narrow.weight.add_(0.02),
    "state dict": _load_other_weights,
    "the block's hook": lambda model: model.storeys[0].register_forward_hook(lambda _, __, out: -out),
}


@pytest.mark.parametrize("name", LATE_CHANGES)
def test_a_late_change_takes_effect(native, name):
    Pair(native).change(LATE_CHANGES[name])


def test_a_changed_global_or_class_takes_effect(native, monkeypatch):
    pair = Pair(native)
    pair.change(lambda _: monkeypatch.setitem(globals(), "GAIN", -1.0))
    pair.change(lambda _: monkeypatch.setattr(nn.GELU, "forward", lambda self, x: -x))
    pair.change(lambda _: monkeypatch.setattr(Storey, "forward", lambda self, x: self.mixer(x)))


def test_a_patched_method_takes_effect(native, monkeypatch):
    class Rule:
        def apply(self, x):
            return x

    class Plain(nn.Module):
        def finish(self, x):
            return x

    class Ruled(Plain):
        def __init__(self):
            super().__init__()
            self.rule, self.layer = Rule(), nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            return self.finish(x + self.layer(self.rule.apply(x)))

    pair = Pair(native, (Tower(Ruled), {"x": torch.randn(2, 24, WIDTH)}))
    pair.change(lambda _: monkeypatch.setattr(Rule, "apply", lambda self, x: -x))
    pair.change(lambda _: monkeypatch.setattr(Plain, "finish", lambda self, x: -x))
    pair.change(lambda _: monkeypatch.setattr(Ruled, "finish", lambda self, x: 2 * x))


@pytest.mark.parametrize(
    "add",
    [
        lambda layer: layer.register_forward_hook(lambda _, __, out: -out),
        lambda layer: layer.register_forward_pre_hook(lambda _, args: -args[0]),
        lambda layer: nn.modules.module.register_module_forward_hook(
            lambda module, _, out: -out if module is layer else None
        ),
    ],
)
def test_a_late_hook_runs_until_it_is_removed(native, graphs, add):
    pair = Pair(native)
    before = pair.check()
    with contextlib.ExitStack() as hooks:
        pair.change(lambda model: hooks.enter_context(add(model.storeys[1].mixer.give)), captured=False)
        assert "hook" in pair.report.uncaptured["storeys.1"]
        assert "ran uncaptured" in str(pair.report)
    assert torch.equal(pair.check(), before)
    assert len(graphs) == 1


@pytest.mark.parametrize("name", ["mixer", "narrow"])
def test_a_replaced_forward_runs(native, name):
    Pair(native).change(
        lambda model: setattr(getattr(model.storeys[1], name), "forward", lambda x: x[..., :WIDTH]), False
    )


def test_types_autocast_and_recipes_take_effect(native):
    pair = Pair(native)
    pair.check()
    problems = {}
    for recipe in ("int8", "exact"):
        with nb.recipe(recipe), nb.trace() as calls:
            pair.check()
        (problems[recipe],) = {call.problem for call in calls if call.op == "attention"}
    assert problems["int8"] != problems["exact"]
    with torch.autocast(native.device, torch.bfloat16):
        pair.check()
    pair.model.half(), pair.twin.half()
    assert pair.check(x=pair.inputs["x"].half()).dtype == torch.float16


def test_a_weight_of_another_type_is_not_read_as_the_first(native):
    pair = Pair(native)
    pair.check()
    for model in (pair.model, pair.twin):
        model.storeys[0].narrow.bias.data = model.storeys[0].narrow.bias.data.half()
    pair.check()


def single_flux():
    """Without its double block, which takes three times as long to trace."""
    model, inputs = tiny.flux()
    del model.transformer_blocks[0]
    return model, inputs


def test_lora_its_scale_and_its_removal_take_effect(native, graphs):
    from peft import LoraConfig

    def add(model):
        model.add_adapter(LoraConfig(r=8, target_modules=["to_v", "proj_mlp"]))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_()

    pair = Pair(native, single_flux())
    plain = pair.check()
    pair.change(add)
    pair.change(lambda model: model.set_adapters("default", -1.0))
    count = len(graphs)
    pair.change(lambda model: model.set_adapters("default", 3.0))
    pair.check(joint_attention_kwargs=None)
    assert len(graphs) == count
    pair.change(lambda model: model.unload_lora())
    assert torch.equal(pair.check(), plain)


def test_a_replaced_processor_runs_with_its_side_effects(native):
    from diffusers.models.transformers.transformer_flux import FluxAttnProcessor

    class Loud(FluxAttnProcessor):
        def __call__(self, attn, hidden_states, *rest):
            self.seen = hidden_states
            return super().__call__(attn, 30 * hidden_states, *rest)

    pair = Pair(native, single_flux())
    pair.change(lambda model: model.single_transformer_blocks[0].attn.set_processor(Loud()))
    seen = [model.single_transformer_blocks[0].attn.processor.seen for model in (pair.model, pair.twin)]
    assert error(*seen) < CLOSE


@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
def test_offloading_may_come_late(native, level):
    pair = Pair(native, single_flux())
    pair.check()
    pair.model.enable_group_offload(torch.device(native.device), offload_type=level, num_blocks_per_group=1)
    for _ in range(2):
        pair.check(captured=level == "block_level")


def test_a_hook_from_before_optimize_runs_and_may_be_removed(native, graphs):
    from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module

    class Negate(ModelHook):
        def post_forward(self, module, output):
            return -output

    model = Tower()
    add_hook_to_module(model.storeys[0], Negate())
    pair = Pair(native, (model, {"x": torch.randn(2, 24, WIDTH)}))
    pair.change(lambda model: remove_hook_from_module(model.storeys[0]))
    assert len(graphs) == 1


def test_hidden_states_are_returned_and_leave_the_blocks_captured(native, graphs):
    pair = Pair(native, tiny.llama())
    with torch.no_grad():
        both = [model(**pair.inputs, output_hidden_states=True) for model in (pair.model, pair.twin)]
    assert max(map(error, *(output.hidden_states for output in both))) < CLOSE
    assert (len(graphs), pair.reasons) == (1, "")
    pair.check()


def test_a_padded_mask_is_not_taken_for_a_plain_window(native):
    pair = Pair(native, tiny.gemma2())
    plain = pair.check()
    mask = torch.ones_like(pair.inputs["input_ids"])
    mask[:, 10:20] = 0
    assert error(pair.check(attention_mask=mask), plain) > 3 * CLOSE


def test_moving_to_the_cpu_and_back(cuda):
    model, inputs = tiny.place((Tower().eval(), {"x": torch.randn(2, 24, WIDTH)}), "cuda", cuda.dtype)
    report = nb.optimize(model)
    first = tiny.run(model, inputs)
    assert error(tiny.run(*tiny.place((model, inputs), "cpu", cuda.dtype)), first) < 2 * CLOSE
    assert "CUDA" in report.uncaptured["storeys.0"]
    assert torch.equal(tiny.run(model.cuda(), inputs), first)


def test_modes_see_each_operation(native):
    class Negate(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return -func(*args, **kwargs or {}) if func is F.gelu else func(*args, **kwargs or {})

    pair = Pair(native)
    before = pair.check()
    with Negate():
        assert error(pair.check(captured=False), before) > 3 * CLOSE
    with FlopCounterMode(display=False):
        pair.check(captured=False)
    with torch.device(native.device):
        pair.check()
    with torch.inference_mode():
        pair.check()


def test_with_gradients_on_backward_still_raises(native):
    pair = Pair(native)
    expected = pair.check()
    with pytest.raises(RuntimeError, match="inference"):
        pair.model(**pair.inputs).sum().backward()
    assert "no_grad" in pair.reasons
    assert torch.equal(pair.model.requires_grad_(False)(**pair.inputs), expected)
    assert not pair.reasons


def test_new_sizes_stop_causing_captures(native, graphs):
    pair = Pair(native)
    for batch, tokens in [(2, 24), (2, 30), (2, 50), (3, 31), (5, 64), (4, 19)]:
        pair.check(x=native.normal(batch, tokens, WIDTH))
    assert len(graphs) == 3
    pair.check(captured=False, x=native.normal(1, 30, WIDTH))
    assert len(graphs) == 3


def test_a_view_and_a_new_tensor_share_the_graph_for_variable_sizes(native, graphs):
    pair = Pair(native)
    for tokens in (24, 30):
        pair.check(x=native.normal(2 * tokens, WIDTH).view(2, tokens, WIDTH))
    assert len(graphs) == 2


def test_a_value_that_always_changes_stops_causing_captures(native, graphs):
    class Counting(Storey):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x + self.mixer(x) * self.calls

    pair = Pair(native, (Tower(Counting), {"x": torch.randn(2, 24, WIDTH) / 8}), input_format=None)
    pair.repeats = 0
    for call in range(6):
        pair.check(captured=call < 4)
    assert len(graphs) == 4
    assert [storey.calls for storey in pair.model.storeys] == [6] * 3


def test_a_transposed_input_shares_the_graph_and_is_written(native, graphs):
    class InPlace(Storey):
        def forward(self, x):
            x += self.mixer(x)
            return x + 0

    pair = Pair(native, (Tower(InPlace), {}))
    start = native.normal(2, WIDTH, 24).mT
    inputs = start.clone(), start.clone()
    outputs = [tiny.run(model, {"x": x}) for model, x in zip((pair.model, pair.twin), inputs, strict=True)]
    assert max(error(*outputs), error(*inputs)) < CLOSE < error(inputs[0], start)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "write",
    [
        lambda state: state.data.mul_(2),
        lambda state: setattr(state, "data", state * 2),
        lambda state: torch._foreach_mul_([state], 2),
    ],
)
def test_a_write_that_counts_no_version_is_not_replayed_on_a_copy(native, graphs, write):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.state = nn.Linear(WIDTH, WIDTH), nn.Buffer(torch.ones(WIDTH))

        def forward(self, x):
            write(self.state)
            return self.layer(x) * self.state

    pair = Pair(native, (Tower(Counting), {"x": torch.randn(2, 24, WIDTH)}))
    pair.repeats = 0
    for _ in range(5):
        pair.check()
    assert writes_inputs(graphs[0].graph)


def test_stacked_weights_are_not_taken_for_inputs_that_the_block_writes(graphs, monkeypatch):
    monkeypatch.setattr(stacking, "DEVICE_TYPE", "cpu")
    pair = Pair(TARGETS["cpu"])
    for storey in pair.model.storeys:
        for layer in storey.mixer.children():
            layer.set_weight(layer.quantized.unpack())  # as on a GPU
        stacking.stack_projections(storey)
    pair.check()
    assert "linear_stacked" in graphs[0].code
    assert not writes_inputs(graphs[0].graph)


def test_what_cannot_be_traced_runs_once_and_says_why(native, graphs, capsys):
    class Talking(Storey):
        def forward(self, x):
            print("here")
            return super().forward(x)

    pair = Pair(native, (Tower(Talking), {"x": torch.randn(2, 24, WIDTH)}))
    pair.repeats = 0
    pair.check(captured=False)
    assert capsys.readouterr().out.count("here") == 6
    assert "test_capture.py" in pair.reasons
    assert not graphs


def test_a_loop_over_tokens_is_not_unrolled_to_its_end(native, graphs, monkeypatch):
    class Recurrent(Storey):
        def forward(self, x):
            return torch.stack([self.mixer.ask(token) for token in x.unbind(1)], 1)

    monkeypatch.setattr(variant, "MOST_NODES", 30)
    pair = Pair(native, (Tower(Recurrent), {"x": torch.randn(2, 100, WIDTH)}))
    pair.check(captured=False)
    assert "more than 30 nodes" in pair.reasons
    assert not graphs


def test_only_the_commonest_kinds_are_captured(native, graphs, monkeypatch):
    monkeypatch.setattr(capture, "MOST_KINDS", 1)
    model = Tower()
    model.storeys[0].bend = nn.ReLU()
    pair = Pair(native, (model, {"x": torch.randn(2, 24, WIDTH)}))
    pair.check(captured=False)
    assert (list(pair.report.uncaptured), len(graphs)) == (["storeys.0"], 1)


def test_export_sees_the_whole_model(native):
    pair = Pair(native)
    expected = pair.check()
    with torch.no_grad():
        program = torch.export.export(pair.model, (), pair.inputs)
    assert error(tiny.run(program.module(), pair.inputs), expected) < CLOSE


def test_without_a_compiler_it_runs_uncaptured_and_tries_once(native, monkeypatch):
    tries = []

    def generate(*_):
        tries.append(1)
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(backend, "generate", generate)
    pair = Pair(native)
    pair.check(captured=False)
    pair.check(captured=False, x=native.normal(2, 30, WIDTH))
    assert "no C compiler" in pair.reasons
    assert len(tries) == 1


def test_a_bad_input_raises_the_models_own_error_and_spoils_nothing(native):
    pair = Pair(native)
    with pytest.raises(RuntimeError, match="normalized_shape") as raised:
        tiny.run(pair.model, {"x": native.normal(2, 24, 100)})
    assert type(raised.value) is RuntimeError
    pair.check()


def test_attention_that_optimize_leaves_stays_pytorchs(native):
    pair = Pair(native, attention=None)
    with nb.trace() as calls:
        pair.check()
    assert "attention" not in {call.op for call in calls}


def test_copies_have_their_own_weights(native):
    pair = Pair(native)
    first = pair.check()
    for other in (copy.deepcopy(pair.model), pickle.loads(pickle.dumps(pair.model))):
        assert torch.equal(tiny.run(other, pair.inputs), first)
        other.storeys[0].first.weight.data.neg_()
        assert error(tiny.run(other, pair.inputs), first) > 3 * CLOSE
    assert torch.equal(pair.check(), first)


def test_a_deleted_model_frees_its_weights(native):
    pair = Pair(native)
    pair.check()
    weight = weakref.ref(pair.model.storeys[0].widen.codes)
    del pair.model
    gc.collect()
    assert weight() is None


def test_threads_get_their_own_results_from_the_first_call(native, graphs):
    pair = Pair(native)
    inputs = [{"x": native.normal(2, 24, WIDTH)} for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda each: tiny.run(pair.model, each), inputs))
    assert all(torch.equal(output, pair.check(**each)) for output, each in zip(outputs, inputs, strict=True))
    assert len(graphs) == 1


@pytest.mark.parametrize("ran_before", [False, True])
def test_the_users_compile_sees_the_whole_model(native, graphs, ran_before):
    pair, theirs = Pair(native), []
    expected = tiny.run(pair.model if ran_before else pair.twin, pair.inputs)
    torch.compiler.reset()
    compiled = torch.compile(
        pair.model, backend=lambda graph, _: theirs.append(graph) or graph, fullgraph=True
    )
    assert error(tiny.run(compiled, pair.inputs), expected) < CLOSE
    assert (len(theirs), len(graphs)) == (1, ran_before)
    pair.check()


def test_small_blocks_are_replayed_and_leave_random_numbers_alone(cuda, recordings):
    pair = Pair(cuda)
    state = torch.cuda.get_rng_state()
    first = pair.check()
    assert len(recordings) == 3
    assert torch.equal(torch.cuda.get_rng_state(), state)
    pair.check(x=pair.inputs["x"].flip(0))
    assert len(recordings) == 3
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(pair.check(), first)


def test_a_float_that_has_become_a_variable_is_replayed_with_each_value(cuda, graphs, recordings):
    pair = Pair(cuda)
    for strength in (-1.0, 3.0):
        pair.change(lambda model, to=strength: [setattr(each, "strength", to) for each in model.storeys])
    assert (len(graphs), len(recordings)) == (2, 9)


def test_a_recording_that_waits_for_the_device_fails_and_spoils_nothing(cuda):
    ones = torch.ones(1 << 20, device=cuda.device)
    recorder = Recorder(ones.device)
    with pytest.raises(RuntimeError):
        recorder.record(lambda: ones.sum().item())
    gc.collect()
    torch.cuda.empty_cache()
    graph, doubled = recorder.record(lambda: ones * 2)
    graph.replay()
    assert doubled.sum().item() == 2 * len(ones)


def test_sizes_that_depend_on_values_are_followed_at_every_call(native, recordings):
    class Picky(Storey):
        def forward(self, x):
            return x + self.mixer.ask(x[0, x[0, :, 0].nonzero().flatten()].sum(0))

    pair = Pair(native, (Tower(Picky), {"x": torch.randn(2, 24, WIDTH).relu()}))
    pair.check()
    pair.check(x=pair.inputs["x"].flip(0))
    assert not recordings


def test_dropout_draws_the_numbers_that_it_draws_uncaptured(native):
    pair = Pair(native)
    for model in (pair.model, pair.twin):
        for storey in model.storeys:
            storey.bend = nn.Dropout()
    for seed in range(5):
        outputs = []
        for model in (pair.model, pair.twin):
            torch.manual_seed(seed)
            outputs.append(tiny.run(model, pair.inputs))
        assert error(*outputs) < CLOSE
    assert not pair.reasons


def test_the_users_cuda_graph_replays(cuda):
    pair = Pair(cuda)
    pair.check()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = tiny.run(pair.model, pair.inputs)
    pair.inputs["x"].normal_()
    graph.replay()
    assert torch.equal(output, pair.check())


def test_the_users_settings_neither_change_nor_matter(native, graphs):
    theirs = {"recompile_limit": 0, "suppress_errors": True, "assume_static_by_default": False}
    configs = torch._dynamo.config, torch._inductor.config
    with torch._dynamo.config.patch(theirs), torch._inductor.config.patch(freezing=True):
        before = [config.get_config_copy() for config in configs]
        Pair(native).check()
        assert [config.get_config_copy() for config in configs] == before
    assert len(graphs) == 1


def test_optimizing_again_turns_capturing_off_and_on(native, graphs):
    pair = Pair(native)
    nb.optimize(pair.model, capture=False)
    assert torch.equal(pair.check(), tiny.run(pair.twin, pair.inputs))
    assert not graphs
    nb.optimize(pair.model, capture=True)
    pair.check()
    assert len(graphs) == 1


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_shown_on_a_terminal(native, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    with contextlib.redirect_stderr(stream):
        Pair(native).check()
    assert ("capturing Storey" in stream.getvalue()) == terminal
