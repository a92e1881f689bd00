"""The decoding steps of one call of `generate`.

The loop waits for each token, to learn whether to stop. The device does not wait for the loop: a step needs
only the token, so it starts on a stream of its own as soon as that is chosen. If the loop then stops, nothing
has seen the step. Processors, criteria and streamers are called exactly as they would be without us.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import StoppingCriteriaList

from narrowbit import private
from narrowbit.errors import UnsupportedError
from narrowbit.generate import lending
from narrowbit.generate.fingerprint import Snapshot
from narrowbit.generate.program import CACHE, MASK, TOKENS, Program, stepping
from narrowbit.generate.shelf import Shelf
from narrowbit.generate.start import Start, TooSoonError
from narrowbit.graph.caches import is_plain_cache
from narrowbit.graph.obstacles import ObstacleError

# Elsewhere an early step would gain nothing, and the last would be wasted.
_RUN_AHEAD = {"cuda"}
_NO_CACHE = "it has no DynamicCache, or offloads it"


def _is_dynamic(cache: Any, or_none: bool = False) -> bool:
    """Early versions of transformers have no cache until the prompt has run."""
    return or_none if cache is None else is_plain_cache(cache) and not cache.is_compileable


class _Criteria(StoppingCriteriaList):  # type: ignore[misc]
    """The loop calls its criteria first of all with a new token."""

    tell: Callable[[Tensor, int | None], None] | None = None

    def __call__(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.tell is not None:
            self.tell(input_ids, self.max_length)
        return super().__call__(input_ids, *args, **kwargs)

    def __reduce_ex__(self, _: Any) -> Any:
        return StoppingCriteriaList, (list(self),)


class Steps:
    """Called as the model is. A call that is no step, or that it cannot take, goes to the model."""

    def __init__(self, model: Any, shelf: Shelf, has_callbacks: bool, in_fp8: bool) -> None:
        self.model, self._shelf, self._has_callbacks, self._in_fp8 = model, shelf, has_callbacks, in_fp8
        self.is_accepted = self._is_too_soon = False
        self._has_common_inputs = private.has_common_inputs(model)
        self._left: float | None = None
        """The most steps that are still to come. None before the first token."""
        self._start: Start | None = None
        self._program: Program | None = None
        self._dynamic: Callable[[], Any] = lambda: None
        self._snapshot: Snapshot | None = None
        self._is_ahead = False

    def watch(self, criteria: Any) -> Any:
        """The criteria, which now tell us of each new token."""
        if type(criteria) is not StoppingCriteriaList:
            self.require_steps("its stopping criteria are of its own class")
            return criteria
        watched = _Criteria(criteria)
        watched.tell = self._on_token
        return watched

    def accept(self, inputs: dict[str, Any], generation_config: Any) -> bool:
        """Whether the loop should run its steps through this object."""
        self._shelf.reasons.pop(self._shelf.name, None)
        self.is_accepted = True
        if generation_config.disable_compile:
            self._give_up("disable_compile is set")
        elif not generation_config.use_cache or not _is_dynamic(inputs.get(CACHE), or_none=True):
            self._give_up(_NO_CACHE)
        elif generation_config.output_hidden_states or generation_config.output_attentions:
            self._give_up("it was asked for hidden states or attentions")
        elif generation_config.is_assistant or (generation_config.num_beams or 1) > 1:
            self._give_up("it searches beams, or assists another model")
        return self.is_accepted

    def _give_up(self, reason: str) -> None:
        self.close()
        self._restore()
        self.is_accepted = False
        self._shelf.reasons[self._shelf.name] = reason
        self.require_steps(reason)

    def require_steps(self, reason: str) -> None:
        """Raises if the call cannot do without our steps, which it will not have for this reason."""
        if self._in_fp8:
            raise UnsupportedError(
                f"kv_cache is 'fp8', which this call cannot keep: {reason}."
                " With generate(..., kv_cache=None) its cache has the model's type"
            ) from None

    def _on_token(self, input_ids: Tensor, max_length: int | None) -> None:
        if not self.is_accepted:
            self.require_steps("it uses beams, an assistant or a static cache")
        self._left = float("inf") if max_length is None else max_length - input_ids.shape[1]
        program, start = self._program, self._start
        if program is None or start is None or not program.is_recorded or self._is_ahead or self._left <= 0:
            return
        # A position past the model's last may be an error, which only a step that is wanted may raise.
        room = min(program.capacity, start.longest or program.capacity)
        if input_ids.device.type in _RUN_AHEAD and program.fixed.tokens.length < room:
            program.load_next(input_ids[:, -1:])
            program.replay(aside=True)
            self._is_ahead = True

    def __call__(self, **inputs: Any) -> Any:
        """The model's output."""
        tokens = inputs.get(TOKENS)
        if self.is_accepted and self._left is not None and tokens is not None and tokens.shape[1:] == (1,):
            self._shelf.steps += 1
            try:
                if not (self._is_too_soon and self._shelf.is_too_soon(tokens.device)):
                    with stepping():
                        return self._step(inputs)
            except TooSoonError:
                self._give_up("it has taken too few steps to repay a recording")
                self.is_accepted = self._is_too_soon = True
            except ObstacleError as obstacle:  # the dynamic cache has not gained the token
                self._give_up(str(obstacle))
        return self.model(**inputs)

    def _step(self, inputs: dict[str, Any]) -> Any:
        program, was_ahead, self._is_ahead = self._program, self._is_ahead, False
        if self._snapshot is not None and not self._snapshot.holds():
            raise ObstacleError("the model changed between two steps")
        if not _is_dynamic(inputs.get(CACHE)):
            raise ObstacleError(_NO_CACHE)
        if program is None or not program.fixed.holds(inputs[CACHE]):
            self.finish()
            program, output = self._begin(inputs)
        elif program.fixed.tokens.length == program.capacity:
            program = self._program = None  # its memory goes as the larger cache takes each layer
            program, output = self._begin(inputs)
        else:
            output = self._continue(program, inputs, was_ahead)
        program.fixed.tokens.length += 1
        return type(output)(**{**output, CACHE: inputs[CACHE]})

    def _begin(self, inputs: dict[str, Any]) -> tuple[Program, Any]:
        self._dynamic = weakref.ref(inputs[CACHE])
        start = self._start = Start(self.model, self._shelf, inputs, self._left or 1, self._in_fp8)
        self._program, output = start.first_step(inputs)
        self._is_too_soon = False
        self._shelf.reasons.pop(self._shelf.name, None)
        if start.why_unrecorded is not None:
            self._shelf.reasons[self._shelf.name] = start.why_unrecorded
        self._snapshot = Snapshot(start.fingerprint) if self._has_callbacks else None
        return self._program, output

    def _continue(self, program: Program, inputs: dict[str, Any], was_ahead: bool) -> Any:
        if not program.takes(inputs):
            raise ObstacleError("the inputs of its steps differ in more than their values")
        if was_ahead and (self._has_common_inputs or program.has(inputs)):
            program.wait()
            return program.output
        program.load(inputs)
        if not (self._has_common_inputs or program.has(inputs, MASK)):
            raise ObstacleError("its mask changes between two steps")
        if not program.is_recorded:
            return program.call(self.model)
        program.replay()
        return program.output

    def finish(self) -> None:
        """Gives the dynamic cache its tokens back if anything still holds it, and shelves the program."""
        program, start = self._program, self._start
        self.close()
        self._restore()
        if program is not None and start is not None:
            program.leave()
            start.shelve(program)

    def _restore(self) -> None:
        if (dynamic := self._dynamic()) is not None:
            for layer in dynamic.layers:
                lending.restored(layer)

    def close(self) -> None:
        """Lets the program go. Its tokens stay for as long as the dynamic cache may ask for them."""
        if self._program is not None:
            self._program.wait()
        self._program = self._start = self._snapshot = None
