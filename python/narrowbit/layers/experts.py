"""A layer of experts with quantized weights."""

import functools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from narrowbit import _C, private
from narrowbit.errors import UnsupportedError
from narrowbit.layers.linear import QuantizedLinear, _change_class, keeping_integers, running_device
from narrowbit.layers.settings import AUTO, _automatic_input, _place
from narrowbit.layers.stored import MISFITS
from narrowbit.ops.experts import experts
from narrowbit.ops.quantized import QuantizedTensor
from narrowbit.ops.storage import EXTRA_PARTS, FLOATS, PLAIN, RESIDENT, geometry

if TYPE_CHECKING:
    from narrowbit.convert.stacks import Source

STACKS = ("gate_up", "down")
OWN_NAMES = frozenset(
    {"by_expert", "float_class", "gate_limit", "kind", "layouts", "settings", "source", "vulkan_buffers"}
)
"""What a module gains when it is quantized."""
_PARTS = ("codes", "scales", *EXTRA_PARTS)
_TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
_PROBED_TOKENS = (1, 1024)


class Kind(NamedTuple):
    """All that decides which kernels take a layer."""

    experts: int
    outer: int
    inner: int
    gate_up: str
    down: str
    activation: str

    def shape(self, stack: str) -> torch.Size:
        """[experts, rows, columns] of "gate_up" or "down"."""
        rows = self.inner if self.activation.startswith("ungated_") else 2 * self.inner
        return torch.Size(
            (self.experts, *((rows, self.outer) if stack == "gate_up" else (self.outer, self.inner)))
        )

    def refusal(
        self, device: int, dtype: torch.dtype, input_format: str | None, backend: str | None
    ) -> str | None:
        """Why no kernel takes it. `device` is a CUDA device's index, or -1 for the CPU."""
        fields = self._asdict() | {"top": 1, "dtype": _TYPE_NAMES[dtype], "input_format": input_format}
        text = " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)
        problems = [f"experts tokens={tokens} {text}" for tokens in _PROBED_TOKENS]
        return _refusal(backend or ("cpu" if device < 0 else "cuda"), max(device, 0), *problems)


@functools.cache
def _refusal(backend: str, device: int, *problems: str) -> str | None:
    request = json.dumps({"backend": backend, "device": device, "problems": problems})
    try:
        results = json.loads(_C.run_tool("explain", request))["results"]
    except ValueError as error:  # such as an input format that only linear layers take
        return str(error)
    for result in results:
        if not result["kernel"]:
            reasons = dict.fromkeys(refusal["reason"] for refusal in result["refusals"])
            return f"no kernel takes these experts: {'; '.join(reasons)}"
    return None


@private.constant_under_dynamo
def _automatic(device: int, dtype: torch.dtype, backend: str | None, *fields: Any) -> tuple[str | None, int]:
    """The input's format, and the most tokens for each expert that stay floats."""
    return _automatic_for(device, dtype, backend, Kind(*fields))


@functools.cache
def _automatic_for(
    device: int, dtype: torch.dtype, backend: str | None, kind: Kind
) -> tuple[str | None, int]:
    first, second = (_automatic_input(each, device, dtype, backend) for each in (kind.gate_up, kind.down))
    if first[0] is None or kind.refusal(device, dtype, first[0], backend):
        return None, 0
    if kind.refusal(device, dtype, None, backend):
        return first[0], 0
    # On a GPU, FP4 codes meet an expert's tokens in 16 bits, even if those are quantized.
    widens = device >= 0 and geometry(kind.gate_up).codes_per_byte > 1 and first[0] != "int8_row"
    if widens or first != second:
        return None, 0
    # On an H200, INT8 inputs lose at 8 tokens an expert and win at 16, whatever the weights.
    return ("int8_row", 12) if device >= 0 and first[0] == "int8_row" and first[1] else first


@dataclass(frozen=True)
class ExpertsSettings:
    """A layer's arguments to `narrowbit.experts`, beyond what it computes."""

    input_format: str | None = AUTO
    """"auto" follows each call's device, type and size."""
    backend: str | None = None

    def planned_input(self, kind: Kind, device: torch.device, dtype: torch.dtype) -> str | None:
        """What long inputs are quantized to on this device.

        Raises:
            UnsupportedError: No kernel takes such a layer.
        """
        index = _place(device, dtype)[0]
        format = (
            _automatic(index, dtype, self.backend, *kind)[0]
            if self.input_format == AUTO
            else self.input_format
        )
        if reason := kind.refusal(index, dtype, format, self.backend):
            raise UnsupportedError(reason)
        return format


class QuantizedExperts(nn.Module):
    """`narrowbit.experts` as a module, called as transformers calls its experts.

    Each stack is kept as a `QuantizedLinear` keeps its weight, under names that start with `gate_up_` or
    `down_`: frozen integer parameters, which `.to(dtype)` leaves alone and offloading moves.
    """

    gate_up_bias: nn.Parameter | None
    down_bias: nn.Parameter | None
    source: "Source | None" = None
    """How the float module that it replaces kept its experts."""
    float_class: type[nn.Module]

    def __init__(
        self,
        gate_up: QuantizedTensor,
        down: QuantizedTensor,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        *,
        activation: str = "silu",
        limit: float | None = None,
        by_expert: bool = False,
        settings: ExpertsSettings | None = None,
    ) -> None:
        """Keeps the stacks in the layout that they have: pack them first.

        With `by_expert` it takes no routing: the input has an equal run of rows for each expert, and a row of
        zeros for a token that the expert does not get. There are no biases then.
        """
        super().__init__()
        if len(down.shape) != 3:
            raise ValueError(f"down has shape {list(down.shape)}; expected [experts, rows, columns]")
        count, outer, inner = down.shape
        self.kind = Kind(count, outer, inner, gate_up.spelling, down.spelling, activation)
        if gate_up.shape != (expected := self.kind.shape("gate_up")):
            raise ValueError(f"gate_up has shape {list(gate_up.shape)}; expected {list(expected)}")
        if by_expert and (gate_up_bias is not None or down_bias is not None):
            raise ValueError("by_expert is True, which takes no biases")
        self.gate_limit, self.by_expert, self.settings = limit, by_expert, settings or ExpertsSettings()
        self.layouts: dict[str, str] = {}
        self.vulkan_buffers: dict[str, Any] = {}
        for name, stack, bias in zip(STACKS, (gate_up, down), (gate_up_bias, down_bias), strict=True):
            self._keep(name, QuantizedLinear(reshaped(stack, (count * stack.shape[1], stack.shape[2]))))
            self.register_parameter(
                f"{name}_bias", None if bias is None else nn.Parameter(bias.detach(), False)
            )

    def install_in(self, module: nn.Module) -> None:
        """Turns `module` into this layer. Its hooks, and every reference to it, stay as they are."""
        if isinstance(module, QuantizedExperts):
            self.source = module.source
        else:
            vars(module)["float_class"] = type(module)
        _change_class(module, type(self))
        module._parameters.clear()
        module._parameters.update(self._parameters)
        inherited = vars(nn.Module())
        vars(module).update({name: value for name, value in vars(self).items() if name not in inherited})

    def become_float(self, dtype: torch.dtype) -> None:
        """Turns it back into the module that it was installed in, with the dequantized weights."""
        source, floats = self.source, dict[str, Tensor]()
        if source is None or self.get_parameter("down_codes").is_meta:
            raise RuntimeError("experts that are offloaded, or were built quantized, cannot become floats")
        for index, (name, stack) in enumerate(self.quantized().items()):
            floats[source.names[index]] = source.as_kept(stack.dequantize(dtype), index)
            if (bias := self._parameters[f"{name}_bias"]) is not None:
                floats[f"{source.names[index]}_bias"] = source.as_kept(bias.detach(), index)
        self._parameters.clear()
        self._parameters.update({name: nn.Parameter(each, False) for name, each in floats.items()})
        _change_class(self, self.float_class)
        for name in OWN_NAMES:
            del vars(self)[name]

    def arguments(self) -> dict[str, Any]:
        """The constructor's keywords that say what it computes."""
        return {"activation": self.kind.activation, "limit": self.gate_limit, "by_expert": self.by_expert}

    def quantized(self) -> dict[str, QuantizedTensor]:
        """The stacks "gate_up" and "down"."""
        return {name: reshaped(self._as_layer(name).quantized, self.kind.shape(name)) for name in STACKS}

    def _bits(self, name: str) -> QuantizedTensor:
        """A stack with integer-typed parts, which the operator accepts. Offloading swaps them."""
        parts: dict[str, Any] = self._parameters
        own = {part: parts[f"{name}_{part}"] for part in _PARTS if f"{name}_{part}" in parts}
        return QuantizedTensor.of_parts(
            own | {"data": own["codes"]}, getattr(self.kind, name), self.kind.shape(name), self.layouts[name],
            self.vulkan_buffers[name],
        )  # fmt: skip

    def _as_layer(self, name: str) -> QuantizedLinear:
        """One linear layer of all the experts' rows, on the same memory."""
        stack = self._bits(name)
        stack.shape = torch.Size((math.prod(stack.shape[:2]), stack.shape[2]))
        return QuantizedLinear(stack)

    def _keep(self, name: str, layer: QuantizedLinear) -> None:
        self.kind = self.kind._replace(**{name: layer.spelling})  # type: ignore[arg-type]
        self.layouts = self.layouts | {name: layer.layout}
        self.vulkan_buffers = self.vulkan_buffers | {name: layer.vulkan_buffers}
        for part in EXTRA_PARTS:
            self._parameters.pop(f"{name}_{part}", None)
        self._parameters.update({f"{name}_{part}": value for part, value in layer.named_parameters()})

    def forward(self, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        """Takes the tokens, then their experts' indices and weights, under whatever names a model uses."""
        if self.by_expert:
            hidden_states = hidden_states.reshape(-1, self.kind.outer)
            indices, weights = routing_by_expert(hidden_states, self.kind.experts)
        else:
            indices, weights = routing_of(*routing, *named.values())
        gate_up, down = self._bits("gate_up"), self._bits("down")
        out = experts(
            hidden_states, gate_up, down, indices, weights, activation=self.kind.activation,
            gate_up_bias=self._parameters["gate_up_bias"], down_bias=self._parameters["down_bias"],
            limit=self.gate_limit, input_format=self._input_format(hidden_states, indices),
            backend=self.settings.backend,
        )  # fmt: skip
        return out.to(hidden_states.dtype)

    def _input_format(self, input: Tensor, indices: Tensor) -> str | None:
        if self.settings.input_format != AUTO:
            return self.settings.input_format
        if input.dtype not in FLOATS or input.is_meta:
            return None
        device = input.device.index if input.is_cuda else -1
        format, weight_only_rows = _automatic(device, input.dtype, self.settings.backend, *self.kind)
        return (
            None if weight_only_rows and indices.numel() <= weight_only_rows * self.kind.experts else format
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for name in STACKS:
            codes = self.get_parameter(f"{name}_codes")
            if self.layouts[name] != PLAIN and not codes.is_meta and fn(codes.new_empty(0)).is_cuda:
                self._keep(name, QuantizedLinear(self._as_layer(name).quantized.unpack()))
        return super()._apply(keeping_integers(fn), recurse)  # type: ignore[no-untyped-call,no-any-return]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Adds what a linear layer does: an entry that describes each stack's bytes."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in STACKS:
            for part, value in self._as_layer(name).state_dict().items():
                if part == "weight" or self.layouts[name] == RESIDENT:
                    destination[f"{prefix}{name}_{part}"] = value

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Takes codes in the format that they have, from any back end, or the float module's weights."""
        for index, name in enumerate(STACKS):
            start, layer = f"{prefix}{name}_", self._as_layer(name)
            try:
                self._rename_floats(state_dict, prefix, index)
                if (weight := layer._read_weight(state_dict, start)) is None:
                    continue
                if weight.spelling != layer.spelling:
                    kind = self.kind._replace(**{name: weight.spelling})  # type: ignore[arg-type]
                    device = running_device(layer.codes, self.settings.backend)
                    self.settings.planned_input(kind, device, torch.bfloat16)
                if layer._prepare_for(weight, state_dict, start, rest[0]):
                    self._keep(name, layer)
            except MISFITS as error:
                rest[-1].append(f"{start}weight does not fit this layer: {error}")
                return
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _rename_floats(self, state_dict: dict[str, Any], prefix: str, index: int) -> None:
        """Puts a float stack and its bias under our names, the stack as one matrix."""
        if (source := self.source) is None:
            return
        key, start = prefix + source.names[index], f"{prefix}{STACKS[index]}_"
        if (weight := state_dict.pop(key, None)) is not None:
            if (weight := source.as_taken(weight, index)).shape != source.shapes[index]:
                raise ValueError(f"{key} gives {list(weight.shape)}; expected {list(source.shapes[index])}")
            state_dict[start + "weight"] = weight.flatten(0, 1)
        if (bias := state_dict.pop(key + "_bias", None)) is not None:
            state_dict[start + "bias"] = source.as_taken(bias, index)

    def extra_repr(self) -> str:
        """The sizes and the formats."""
        fields = self.kind._asdict() | {"input": self.settings.input_format}
        return ", ".join(f"{name}={value}" for name, value in fields.items())


def reshaped(stack: QuantizedTensor, shape: tuple[int, ...]) -> QuantizedTensor:
    """The same rows under other leading axes."""
    data = stack.data.reshape(*shape[:-1], stack.data.shape[-1]) if stack.layout == PLAIN else stack.data
    return QuantizedTensor.of_parts(
        stack.parts | {"data": data}, stack.spelling, torch.Size(shape), stack.layout, stack.buffers
    )


def routing_of(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and the weights, which keywords may have given in either order."""
    return (second, first) if first.is_floating_point() else (first, second)


def routing_by_expert(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Sends equal runs of the rows to each expert in turn, but for rows of zeros, whose result is zero."""
    numbers = torch.arange(count, device=rows.device)[:, None].expand(count, rows.shape[0] // count)
    indices = torch.where(rows.any(dim=1, keepdim=True), numbers.reshape(-1, 1), -1)
    return indices, torch.ones_like(indices, dtype=torch.float32)
