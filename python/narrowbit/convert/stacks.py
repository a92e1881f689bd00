"""Recognising a float module of experts: where its weights lie, and what it computes between them."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from narrowbit import private
from narrowbit.convert.known_code import KnownCode
from narrowbit.layers.experts import OWN_NAMES, ExpertsSettings, Kind, QuantizedExperts
from narrowbit.layers.settings import AUTO
from narrowbit.ops.quantized import QuantizedTensor, pack

_INTERFACE = frozenset({"has_bias", "is_transposed"})
# It is outside transformers' interface: its caller gives every expert every token, scaled or zeroed.
_BY_EXPERT = KnownCode(
    "transformers.models.llama4.modeling_llama4.Llama4TextExperts",
    "view gate_up_proj shape hidden_size torch bmm chunk act_fn down_proj",
)
_CURVES: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda gate: F.gelu(gate, approximate="tanh"),
    "relu": F.relu,
}
_GATED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **{name: (lambda gate, up, curve=curve: curve(gate) * up) for name, curve in _CURVES.items()},
    "clamped": lambda gate, up: gate * torch.sigmoid(1.702 * gate) * (up + 1),
}
_UNGATED = {
    f"ungated_{name}": curve for name, curve in (_CURVES | {"relu2": lambda x: F.relu(x) ** 2}).items()
}


@dataclass(frozen=True)
class Source:
    """How a float module keeps its experts."""

    names: tuple[str, str]
    """Of its two weights. A bias adds "_bias"."""
    shapes: tuple[torch.Size, torch.Size]
    """Of gate_up and down, as `narrowbit.experts` takes them."""
    is_transposed: bool
    is_interleaved: bool
    activation: str
    limit: float | None
    by_expert: bool

    def gate_first(self, tensor: Tensor) -> Tensor:
        """An [experts, 2I, ...] tensor in the module's order, with the gate's rows before up's."""
        return (
            torch.unflatten(tensor, 1, (-1, 2)).transpose(1, 2).flatten(1, 2)
            if self.is_interleaved
            else tensor
        )

    def as_taken(self, tensor: Tensor, index: int) -> Tensor:
        """The weight or the bias of the module's gate_up (0) or down (1), as `narrowbit.experts` takes it."""
        tensor = tensor.mT if self.is_transposed and tensor.ndim == 3 else tensor
        return tensor if index else self.gate_first(tensor)

    def as_kept(self, tensor: Tensor, index: int) -> Tensor:
        """The inverse of `as_taken`."""
        if self.is_interleaved and not index:
            tensor = torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2)
        return (tensor.mT if self.is_transposed and tensor.ndim == 3 else tensor).contiguous()

    def weight(self, module: nn.Module, index: int, some: Any = slice(None)) -> Tensor:
        """Some experts of the module's gate_up (0) or down (1), as `narrowbit.experts` takes them."""
        return self.as_taken(module.get_parameter(self.names[index]).detach()[some], index)

    def biases(self, module: nn.Module) -> tuple[Tensor | None, Tensor | None]:
        """Likewise."""
        first, second = (module._parameters.get(f"{name}_bias") for name in self.names)
        return None if first is None else self.gate_first(first.detach()), second

    def activate(self, products: Tensor) -> Tensor:
        """What the second product is given, from the first one's results with the gate first."""
        limit = self.limit or math.inf
        if self.activation in _UNGATED:
            return _UNGATED[self.activation](products.clamp(max=limit))
        gate, up = products.chunk(2, -1)
        return _GATED[self.activation](gate.clamp(max=limit), up.clamp(-limit, limit))

    def kind(self, gate_up: str, down: str) -> Kind:
        """Of the layer with stacks of these formats."""
        count, outer, inner = self.shapes[1]
        return Kind(count, outer, inner, gate_up, down, self.activation)

    def layer(
        self,
        gate_up: QuantizedTensor,
        down: QuantizedTensor,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        *,
        device: torch.device,
        dtype: torch.dtype,
        input_format: str | None = AUTO,
        backend: str | None = None,
    ) -> QuantizedExperts:
        """The module's replacement, packed for `device` but left where it is. Gate rows come first.

        Raises:
            UnsupportedError: No kernel takes it.
        """
        settings = ExpertsSettings(input_format, backend)
        settings.planned_input(self.kind(gate_up.spelling, down.spelling), device, dtype)
        if device.type != "cuda" and gate_up.data.is_cpu:
            gate_up, down = pack(gate_up, backend or "cpu"), pack(down, backend or "cpu")
        layer = QuantizedExperts(
            gate_up, down, gate_up_bias, down_bias, activation=self.activation, limit=self.limit,
            by_expert=self.by_expert, settings=settings,
        )  # fmt: skip
        layer.source = self
        return layer


def expert_count(module: nn.Module) -> int:
    """The number of experts in a module that holds them stacked, and is of a kind that we know; else 0."""
    if isinstance(module, QuantizedExperts):
        return module.kind.experts
    down = module._parameters.get("down_proj")
    is_known = vars(module).keys() >= _INTERFACE or _BY_EXPERT.runs(module)
    return len(down) if is_known and down is not None and down.ndim == 3 else 0


def source_of(module: Any) -> Source | str:
    """Describes a module, which may be on `meta`. A string says why its experts cannot be converted."""
    if isinstance(module, QuantizedExperts):
        return f"already {module.kind.gate_up}"
    if not expert_count(module):
        return "these experts do not use transformers' experts interface"
    by_expert = _BY_EXPERT.runs(module)
    if not by_expert and not private.dispatches_experts(module):
        return f"{type(module).__name__} has its own forward"
    if getattr(module, "has_post_expert_norm", False):
        return "each expert's result is normalized"
    has_gate, is_transposed = getattr(module, "has_gate", True), by_expert or module.is_transposed
    names = "gate_up_proj" if has_gate else "up_proj", "down_proj"
    biases = [f"{name}_bias" for name in names if not by_expert and module.has_bias]
    held = {name for name, _ in itertools.chain(module.named_parameters(), module.named_buffers())}
    if other := (held ^ {*names, *biases}) | (OWN_NAMES & vars(module).keys()):
        return (
            f"it has a {min(other)} of its own"
            if min(other) not in (*names, *biases)
            else f"it lacks {min(other)}"
        )
    if any(type(parameter) is not nn.Parameter for parameter in module.parameters()):
        return "its weights are not plain parameters"

    gate_up, down = (module.get_parameter(name) for name in names)
    count, outer, inner = (down.mT if is_transposed else down).shape
    shapes = torch.Size((count, inner * (2 if has_gate else 1), outer)), torch.Size((count, outer, inner))
    if (
        down.numel() == 0
        or gate_up.ndim != 3
        or (gate_up.mT if is_transposed else gate_up).shape != shapes[0]
    ):
        return "its second product does not bring the tokens back to their width"
    limits = {abs(value) for value in vars(module).values() if type(value) in (int, float) and value != 0}
    orders, activations = ((False, True), _GATED) if has_gate else ((False,), _UNGATED)
    for is_interleaved, limit, activation in itertools.product(orders, (None, *sorted(limits)), activations):
        if limit is None and activation == "clamped":
            limit = math.inf  # None would be its default
        source = Source(
            names, shapes, is_transposed, is_interleaved, activation, limit and float(limit), by_expert
        )
        if _activates_alike(module, source):
            return source
    return "its activation is none that `experts` computes"


def _activates_alike(module: Any, source: Source) -> bool:
    """Tries the module's own function on values from tiny to huge, since its name would not tell."""
    columns = source.shapes[0][1]
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(
        6, -(-64 // columns), columns, generator=generator, dtype=torch.float64, device="cpu"
    )
    values = (values * torch.tensor([0.1, 1, 3, 10, 1e2, 1e5], device="cpu")[:, None, None]).flatten(0, 1)
    if source.by_expert:
        gate, up = values.chunk(2, -1)
        own = module.act_fn(gate.clone()) * up
    else:
        own = private.activate_experts(module, values.clone())
    ours = source.activate(source.gate_first(values))
    return bool(own.shape == ours.shape and torch.allclose(own.double(), ours, rtol=1e-5, atol=1e-6))
