"""A call's first decoding step, which finds a program for the rest or makes one."""

import contextlib
import sys
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit import private, tracing
from narrowbit.generate import lending
from narrowbit.generate.audit import Audit
from narrowbit.generate.fingerprint import Fingerprint
from narrowbit.generate.fixed_cache import DENSE, FP8, PAGED, FixedCache, bytes_of
from narrowbit.generate.lending import Shape
from narrowbit.generate.paged import GAPS_IN_A_WINDOW
from narrowbit.generate.program import CACHE, MASK, TOKENS, Program, grows
from narrowbit.generate.shelf import Shelf
from narrowbit.graph.obstacles import ObstacleError, why_observed
from narrowbit.graph.variant import summary
from narrowbit.layers.attention import current_recipe

# A cache holds a multiple of this many tokens, and is not used with room for fewer than that many steps.
_ROUND_TO, _FEWEST_STEPS = 256, 64
_PAGE = 64
_WINDOW_MASKS = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")


class _UnfitError(ObstacleError):
    """The model's code fails on a form of cache."""


class TooSoonError(ObstacleError):
    """No program fits, and one is not yet worth making."""


class Start:
    """Making it raises an `ObstacleError` if the steps must run as they would without us."""

    def __init__(
        self, model: Any, shelf: Shelf, inputs: dict[str, Any], steps_left: float, in_fp8: bool
    ) -> None:
        self._model, self._shelf, self._steps_left, self._in_fp8 = model, shelf, steps_left, in_fp8
        self.longest: int = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
        """The positions that the model was made for."""
        self._device, self._length = inputs[TOKENS].device, inputs[CACHE].get_seq_length()
        self._is_too_soon = not in_fp8 and shelf.is_too_soon(self._device)
        if self._is_too_soon and not shelf.programs:
            raise TooSoonError
        _check_surroundings(self._device)
        self._shapes = _read_cache(inputs[CACHE], self._device)
        sizes = _read_inputs(inputs, self._device, self._length)
        self.fingerprint = Fingerprint(model)
        # A recording must not outlive the memory that it reads, whatever replaces a weight meanwhile.
        self._weights = [tensor.untyped_storage() for tensor in self.fingerprint.tensors]
        if tracing.is_open():
            shelf.clear()  # tuning may follow, and choose other kernels
        self._state = shelf.check(self.fingerprint)
        mask = inputs.get(MASK)
        self._has_gaps = mask is not None and bool((mask[:, 1:] < mask[:, :-1]).any())
        kind = self._device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        self._signature = sizes, self._shapes, self._has_gaps, autocast, current_recipe()
        self.why_unrecorded: str | None = None

    def first_step(self, inputs: dict[str, Any]) -> tuple[Program, Any]:
        """The program, which has taken the cache's tokens, and the step's output."""
        verdicts, key = self._shelf.verdicts, ("form", self._signature)
        has_windows = any(shape.window for shape in self._shapes)
        if self._in_fp8:
            if has_windows and self._has_gaps:
                raise ObstacleError(GAPS_IN_A_WINDOW)
            return self._step(inputs, FP8)
        if verdicts.get(key) != DENSE and not (has_windows and self._has_gaps):
            with contextlib.suppress(_UnfitError):
                return self._step(inputs, PAGED)
        if has_windows and not _has_window_masks(self.fingerprint.modules):
            raise ObstacleError("its cache has a sliding window, and its masks have none")
        result = self._step(inputs, DENSE)
        verdicts[key] = DENSE  # only now is it known that the pages were at fault
        return result

    def shelve(self, program: Program) -> None:
        """Keeps the program for later calls."""
        self._shelf.put(program, self._state)

    def _step(self, inputs: dict[str, Any], form: str) -> tuple[Program, Any]:
        signature = self._signature, form
        program = self._shelf.take(signature, self._length + int(min(self._steps_left, _FEWEST_STEPS)))
        try:
            if program is None:
                # Only a program has an 8-bit cache, so that is made even if it cannot be recorded.
                if not self._in_fp8 and (reason := _why_unfit(self.fingerprint.modules)):
                    raise ObstacleError(reason)
                if self._is_too_soon:
                    raise TooSoonError
                program = self._new_program(signature, inputs, form)
            program.start(inputs)
            program.load(inputs)
            if program.is_recorded:
                program.replay()
                return program, program.output
            return program, self._run_and_record(program)
        except torch.OutOfMemoryError:
            self._shelf.clear()
            if self._in_fp8:
                raise
            raise ObstacleError("there was no memory for a cache with room to grow") from None
        except ObstacleError:
            raise
        except Exception as error:  # if the fault is not the cache's, it comes again
            raise _UnfitError(f"its step fails on a {form} cache: {summary(error)}") from None

    def _new_program(self, signature: object, inputs: dict[str, Any], form: str) -> Program:
        need = self._length + int(min(self._steps_left, max(_ROUND_TO, self._length // 2)))
        capacity, page = need + -need % _ROUND_TO, min(_PAGE, _ROUND_TO)
        if form != DENSE:  # where spare room takes no time
            spare = self._shelf.spare_bytes(self._device)
            while capacity < self.longest and bytes_of(self._shapes, 2 * capacity, page, form) <= spare:
                capacity *= 2
        nbytes = bytes_of(self._shapes, capacity, page, form)
        self._shelf.make_room(nbytes)
        self._shelf.steps = 0
        least_tokens = 0 if self._shelf.may_keep(nbytes) else self._length
        fixed = FixedCache(self._shapes, capacity, page, form, not self._has_gaps, least_tokens)
        return Program(signature, inputs, fixed, nbytes)

    def _run_and_record(self, program: Program) -> Any:
        verdicts, key = self._shelf.verdicts, ("audit", program.signature)
        if self._shelf.replays and tracing.is_open():
            self.why_unrecorded = "a trace must see each call"
        elif self._shelf.replays and self._in_fp8:
            self.why_unrecorded = _why_unfit(self.fingerprint.modules)
        if self.why_unrecorded or not self._shelf.replays:
            return self._checked(program.call(self._model))
        if key not in verdicts:
            with (audit := Audit({each.data_ptr() for each in self._weights} - {0})).watching():
                output = self._checked(program.call(self._model))
            if audit.has_effects or Fingerprint(self._model).marks != self.fingerprint.marks:
                self.why_unrecorded = "its step draws random numbers, or changes the model"
                return output  # such a step must not run twice
            verdicts[key] = audit.objection
        output = program.call(self._model)  # this captures the blocks
        if verdicts[key] is None:
            try:
                program.record(self._model)
            except (RuntimeError, MemoryError) as error:
                self.why_unrecorded = f"its step could not be recorded: {summary(error)}"
        self.why_unrecorded = self.why_unrecorded or verdicts[key]
        return output

    def _checked(self, output: Any) -> Any:
        """Beside the logits, a step may hand on only what the model holds: a replay overwrites the rest."""
        for name in sorted(output.keys() - {"logits", CACHE}):
            if not any(output[name] is tensor for tensor in self.fingerprint.tensors):
                raise ObstacleError(f"its steps return {name}")
        return output


def _check_surroundings(device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise ObstacleError(f"it runs on {device.type}")
    if private.function_modes() or private.top_dispatch_mode() or private.is_observed():
        raise ObstacleError("a mode or a global hook must see each operation")
    if private.is_within_compiled_call():
        raise ObstacleError("it runs within torch.compile")


def _why_unfit(modules: list[nn.Module]) -> str | None:
    for module in modules:
        if reason := why_observed(module):
            return reason
        if any(type(each) not in (Tensor, nn.Parameter) for each in module.parameters(recurse=False)):
            return "a weight is of a subclass of Tensor"
        if private.is_compiled(module):
            return "a module within it is compiled"
        if module.training and vars(module).get("attention_dropout"):
            return "it is in training mode, and its attention has dropout"
    return None


def _has_window_masks(modules: list[nn.Module]) -> bool:
    libraries = {sys.modules.get(type(module).__module__) for module in modules}
    return any(hasattr(library, name) for library in libraries for name in _WINDOW_MASKS)


def _read_cache(dynamic: Any, device: torch.device) -> tuple[Shape, ...]:
    shapes, length = [], dynamic.get_seq_length()
    for layer in dynamic.layers:
        shape = lending.shape_of(layer)
        if shape is None or shape.device != device or layer.get_seq_length() != length:
            raise ObstacleError("its cache has layers that are not plain keys and values")
        shapes.append(shape)
    if not shapes:
        raise ObstacleError("it leaves its cache empty")
    return tuple(shapes)


def _read_inputs(inputs: dict[str, Any], device: torch.device, length: int) -> tuple[object, ...]:
    """What a program's inputs must have in common."""
    sizes: list[object] = []
    for name, value in inputs.items():
        if grows(name, inputs):
            sizes.append(name)
        elif isinstance(value, Tensor) and value.device == device and name != MASK:
            sizes.append((name, value.shape, value.dtype))
        elif isinstance(value, Tensor) and value.device == device and value.shape[1:] == (length + 1,):
            sizes.append((name, value.dtype))
        elif isinstance(value, int | None):
            sizes.append((name, value))
        elif name != CACHE:
            raise ObstacleError(f"a replay cannot take its {name}")
    return tuple(sizes)
