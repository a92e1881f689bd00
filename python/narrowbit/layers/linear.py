"""The linear layer with a quantized weight."""

import warnings
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from narrowbit import _C, private
from narrowbit.layers.settings import AUTO, LinearSettings, choose_settings
from narrowbit.layers.stored import CORRECTION as CORRECTION
from narrowbit.layers.stored import MISFITS, entries_of, read_codes, stored_parts, typed
from narrowbit.layers.weight import WeightView, factorize
from narrowbit.ops.formats import DEFAULT_GROUP_SIZE, parse
from narrowbit.ops.functional import linear
from narrowbit.ops.quantized import CUDA_BACKENDS, QuantizedTensor, pack, quantize
from narrowbit.ops.storage import EXTRA_PARTS, PLAIN, RESIDENT

_STATE = ("layout", "settings", "spelling", "vulkan_buffers", "weight_dtype")
OWN_NAMES = frozenset(
    {*_STATE, *CORRECTION, *EXTRA_PARTS, "codes", "scales", "format", "group_size", "hadamard"}
)
"""What a layer gains when it is quantized."""
_BRANCH_RANKS = range(8, 257, 8)
_is_compiling = torch.compiler.is_dynamo_compiling


def pack_as(weight: QuantizedTensor, layout: str) -> QuantizedTensor:
    """The weight in a layer's layout."""
    return weight.unpack() if layout == PLAIN else pack(weight, "vulkan" if layout == RESIDENT else "cpu")


def _change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """Hooks that hold the old class's `forward` get the new one's."""
    holder, name = private.innermost_forward(module) or (None, "")
    module.__class__ = kind
    if holder is module and name == "forward":
        vars(module).pop(name, None)
    elif holder is not None:
        vars(holder)[name] = kind.forward.__get__(module)


def running_device(codes: Tensor, backend: str | None) -> torch.device:
    """Where a layer with these codes runs, as far as it can tell."""
    return codes.device if codes.is_cuda else torch.device("cuda" if backend in CUDA_BACKENDS else "cpu")


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def keeping_integers(fn: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """What `Module._apply` may do to codes and scales. `Module.type` would cast them as numbers."""

    def apply(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() and (moved := fn(tensor.new_empty(0))).dtype != tensor.dtype:
            return tensor.to(moved.device)
        return fn(tensor)

    return apply


def _fits_the_product(input: Tensor, down: Tensor) -> bool:
    """Whether an INT8 product adds this branch as it goes. Any other takes fewer launches as a residual."""
    if _is_compiling() or not input.is_cuda or not private.is_plain_product(input):
        return False
    return input.dtype == down.dtype != torch.float32 and len(down) in _BRANCH_RANKS


class QuantizedLinear(nn.Linear):
    """An `nn.Linear` that keeps its weight as codes and scales.

    Both are frozen integer parameters, so that `.to(dtype)` leaves their bits alone and offloading moves
    them. `weight` stands in for the float matrix. A low-rank change to it, such as a fused LoRA, is kept
    beside the codes as `correction_up @ correction_down`: rounding it into them would lose most of it.
    Any other new weight turns the layer back into a float `nn.Linear`.
    """

    codes: nn.Parameter
    scales: nn.Parameter
    correction_up: nn.Parameter | None
    correction_down: nn.Parameter | None

    def __init__(
        self,
        weight: QuantizedTensor,
        bias: Tensor | None = None,
        *,
        dtype: torch.dtype = torch.bfloat16,
        settings: LinearSettings | None = None,
    ) -> None:
        """Keeps `weight` in the layout that it has: pack it first. `dtype` is the float weight's."""
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.weight_dtype = dtype
        self.settings = settings or LinearSettings()
        self.set_weight(weight)
        self.register_parameter(
            "bias", bias if bias is None or isinstance(bias, nn.Parameter) else _frozen(bias)
        )
        self._set_correction(None)

    def install_in(self, module: nn.Module) -> None:
        """Turns `module` into this layer. Its hooks, and every reference to it, stay as they are."""
        _change_class(module, type(self))
        module._parameters.pop("weight", None)
        module._parameters.update(self._parameters)
        inherited = vars(nn.Module())
        vars(module).update({name: value for name, value in vars(self).items() if name not in inherited})

    def set_weight(self, weight: QuantizedTensor) -> None:
        """Replaces the codes and scales."""
        self.spelling, self.layout, self.vulkan_buffers = weight.spelling, weight.layout, weight.buffers
        if self.settings.automatic and self.settings.automatic_for != weight.spelling:
            self.settings = replace(self.settings, automatic_for=weight.spelling)
        for name in EXTRA_PARTS:
            self._parameters.pop(name, None)
        for name, part in stored_parts(weight).items():
            setattr(self, name, _frozen(part))

    def share_weight(self, other: "QuantizedLinear") -> None:
        """Takes the very parameters of a layer with the same weight."""
        for name in stored_parts(other._bits()):
            setattr(self, name, getattr(other, name))

    @property
    def format(self) -> str:
        """The name of the weight's format. `spelling` adds its group size and its turn."""
        return parse(self.spelling).name

    @property
    def group_size(self) -> int:
        """How many codes share a scale, in the formats that have this choice."""
        return parse(self.spelling).group_size

    @property
    def hadamard(self) -> int | None:
        """The length of the runs that were turned before rounding, or None."""
        return parse(self.spelling).hadamard

    @property
    def _was_conv1d(self) -> bool:
        """Whether the model's own class has GPT-2's layer here, whose float weight is [inputs, outputs]."""
        return (vars(self).get("nf"), vars(self).get("nx")) == (self.out_features, self.in_features)

    def _bits(self) -> QuantizedTensor:
        """The weight with integer-typed parts, which the operators accept. Offloading swaps them."""
        parts: dict[str, Any] = self._parameters
        shape: Any = (self.out_features, self.in_features)
        return QuantizedTensor.unchecked(
            parts["codes"],
            parts["scales"],
            self.spelling,
            shape,
            DEFAULT_GROUP_SIZE,
            self.layout,
            self.vulkan_buffers,
            parts.get("offsets"),
            parts.get("tensor_scale"),
        )

    @property
    def quantized(self) -> QuantizedTensor:
        """The weight, without any correction."""
        return typed(self._bits())

    def forward(self, input: Tensor) -> Tensor:
        """`F.linear` with the quantized weight."""
        parts: dict[str, Any] = self._parameters
        is_parameter = "bias" in parts  # pruning makes it an attribute
        bias = parts["bias"] if is_parameter else self.bias
        # The commonest call goes straight to the binding: the steps between cost as much as a launch.
        if not _is_compiling() and type(input) is Tensor and type(self) is QuantizedLinear:
            settings, layout = self.settings, self.layout
            with private.without_modes():
                is_readable = layout == PLAIN or (
                    layout != RESIDENT and settings.backend is None and input.is_cpu
                )
                if is_readable and parts["correction_up"] is None and private.is_plain_product(input):
                    product = _C.plain_linear(
                        input, bias, parts["codes"], parts["scales"], layout, self.spelling,
                        DEFAULT_GROUP_SIZE, self.out_features, self.in_features,
                        settings.input_format_for(input, self.out_features, self.in_features), None,
                        settings.accumulate, settings.backend,
                        parts.get("offsets"), parts.get("tensor_scale"),
                    )  # fmt: skip
                    if product is not None:
                        return product
        return self.multiply(input, bias)

    def multiply(self, input: Tensor, bias: Tensor | None, codes: QuantizedTensor | None = None) -> Tensor:
        """The product. `codes` is `input` already quantized."""
        if torch.compiler.is_compiling():
            return self._product(input, bias, codes)
        if private.tracks_tangents():
            return F.linear(input, self.dense_weight(), bias)
        if type(input) is Tensor:
            # Within an attention module's scope, every look at a tensor would go through Python.
            with private.without_modes():
                if not input.is_nested:
                    return self._product(input, bias, codes)
        if isinstance(input, Tensor) and input.is_nested:
            return self._multiply_nested(input, bias)
        return self._product(input, bias, codes)

    def _multiply_nested(self, input: Any, bias: Tensor | None) -> Tensor:
        if input.layout == torch.strided:
            return torch.nested.as_nested_tensor([self.multiply(part, bias) for part in input.unbind()])
        ragged = next(axis for axis, size in enumerate(input.shape) if not isinstance(size, int))
        values = self.multiply(input.values(), bias)
        return torch.nested.nested_tensor_from_jagged(values, input.offsets(), input.lengths(), ragged)

    def _product(self, input: Tensor, bias: Tensor | None, codes: QuantizedTensor | None) -> Tensor:
        settings = self.settings
        input_format = settings.input_format_for(input, self.out_features, self.in_features)
        up, down = self._parameters["correction_up"], self._parameters["correction_down"]
        branch = term = None
        if up is not None and down is not None:
            if codes is None and input_format == "int8_row" and _fits_the_product(input, down):
                branch = down, up
            else:
                term = F.linear(F.linear(input, down), up)
        product = linear(
            input if codes is None else codes,
            self._bits(),
            bias,
            input_format=input_format,
            branch=branch,
            residual=None if _is_compiling() else term,
            out_dtype=None if codes is None else input.dtype,
            accumulate=settings.accumulate,
            backend=settings.backend,
        )
        # In a graph it is spelled as a LoRA is, and the passes treat it as one.
        return product + term if term is not None and _is_compiling() else product

    @property
    def weight(self) -> Tensor:
        """The float matrix. Its shape, type and device cost nothing; reading its values dequantizes."""
        if not torch.compiler.is_compiling():
            return WeightView(self)
        # The note lets a graph pass run `F.linear` on this weight as the layer would.
        settings = {field.name: getattr(self.settings, field.name) for field in fields(self.settings)}
        with torch.fx.traceback.annotate({"narrowbit_settings": settings}):
            return self.dense_weight()

    @weight.setter
    def weight(self, value: Tensor) -> None:
        if isinstance(value, WeightView) and value.layer is self:
            return
        if value.shape != (self.out_features, self.in_features):
            raise ValueError(f"weight has shape {list(value.shape)}; expected {list(self.weight.shape)}")
        if type(value) is nn.Parameter and not self._was_conv1d:  # it may be tied to another module's
            self._become_float(value)
            return
        target = self._as_floats(value)
        if not self._correct(target - self.dense_weight(), target):
            self._leave_codes(target)

    def __setattr__(self, name: str, value: Any) -> None:
        # nn.Module would register a parameter, and never reach the property.
        (object.__setattr__ if name == "weight" else nn.Module.__setattr__)(self, name, value)

    def dense_weight(self) -> Tensor:
        """A float copy of the weight, with its correction."""
        return self._with_correction(self._bits().dequantize()).to(self.weight_dtype)

    def add_to_weight(self, change: Tensor) -> None:
        """Adds a matrix to the weight."""
        change = self._as_floats(change).expand(self.weight.shape)
        if not self._correct(change, change):
            self._leave_codes(self.dense_weight() + change)

    def correction(self) -> tuple[Tensor, Tensor]:
        """`correction_up` and `correction_down`, which have rank 0 if there is no correction."""
        if self.correction_up is None or self.correction_down is None:
            none = self.codes.new_empty(0, dtype=self.weight_dtype)
            return none.view(self.out_features, 0), none.view(0, self.in_features)
        return self.correction_up, self.correction_down

    def _as_floats(self, matrix: Tensor) -> Tensor:
        if self.codes.is_meta or matrix.is_meta:
            raise RuntimeError("a quantized weight cannot be changed while it or the change is offloaded")
        return matrix.detach().to(self.codes.device, torch.float32)

    def _with_correction(self, matrix: Tensor) -> Tensor:
        if self.correction_up is None or self.correction_down is None:
            return matrix
        with torch.autocast("cuda" if matrix.is_cuda else "cpu", enabled=False):
            return matrix.addmm(self.correction_up.float(), self.correction_down.float())

    def _correct(self, change: Tensor, given: Tensor) -> bool:
        """Adds to the correction, as precisely as the weight's type holds `given`. False: it cannot."""
        with torch.autocast(change.device.type, enabled=False):
            factors = factorize(
                self._with_correction(change), given, self.weight_dtype, faint=given is not change
            )
        if factors is not None:
            self._set_correction(factors if len(factors[1]) else None)
        return factors is not None

    def _set_correction(self, factors: tuple[Tensor, Tensor] | None) -> None:
        for name, factor in zip(CORRECTION, factors or (None, None), strict=True):
            self.register_parameter(name, None if factor is None else _frozen(factor))

    def _leave_codes(self, weight: Tensor) -> None:
        if self._was_conv1d:  # an `nn.Linear`'s floats would be saved, and load transposed
            up = (weight - self._bits().dequantize()).to(self.weight_dtype)
            self._set_correction((up, torch.eye(self.in_features, dtype=up.dtype, device=up.device)))
            return
        warnings.warn(
            "a change that is not of low rank has turned a quantized layer back into floats;"
            " call narrowbit.optimize again to quantize it",
            stacklevel=1,  # so that it is shown once
        )
        self._become_float(_frozen(weight.to(self.weight_dtype, copy=True)))

    def _become_float(self, weight: nn.Parameter) -> None:
        for name in self._parameters.keys() - {"bias"}:
            del self._parameters[name]
        for name in _STATE:
            del vars(self)[name]
        self._parameters["weight"] = weight
        _change_class(self, nn.Linear)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        moved = fn(torch.empty(0, dtype=self.weight_dtype, device=self.codes.device))
        if self.layout != PLAIN and moved.is_cuda and not self.codes.is_meta:
            self.set_weight(self._bits().unpack())
        super()._apply(keeping_integers(fn), recurse)  # type: ignore[no-untyped-call]
        self.weight_dtype = moved.dtype
        return self

    def _stacked_parts(self) -> dict[str, Tensor]:
        """The parameters that share a storage with other layers', each on a storage of its own bytes.

        Nothing is copied. Pickles would hold the whole storage for each, and safetensors would refuse them.
        """
        parts = {}
        for name, part in self._parameters.items():
            if type(part) is not nn.Parameter or part.is_meta or not part.is_contiguous():
                continue
            if 0 < part.nbytes < (storage := part.untyped_storage()).nbytes():
                start = int(part.storage_offset()) * part.itemsize
                own = storage[start : start + part.nbytes]
                parts[name] = part.new_empty(0).set_(own, 0, part.shape, part.stride())
        return parts

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        parts = self._stacked_parts().items()
        own = {name: nn.Parameter(part, getattr(self, name).requires_grad) for name, part in parts}
        return state | {"_parameters": self._parameters | own}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Adds a `weight` entry that describes the bytes: LoRA loaders look for that key too."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            destination.update({prefix + name: part for name, part in self._stacked_parts().items()})
        destination.update(entries_of(self._bits(), prefix))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Takes codes in the format that they have, from any back end, or quantizes a float weight."""
        try:
            weight = self._read_weight(state_dict, prefix)
            settings = self.settings if weight is None else self._settings_for(weight)
            if weight is not None:
                self._prepare_for(weight, state_dict, prefix, rest[0])
        except MISFITS as error:
            rest[-1].append(f"{prefix}weight does not fit this layer: {error}")
            return
        if weight is not None:
            self.settings = settings
            up, down = (state_dict.get(prefix + name) for name in CORRECTION)
            target = self.codes.device, self.weight_dtype
            whole = up is not None and down is not None
            self._set_correction((up.to(*target, copy=True), down.to(*target, copy=True)) if whole else None)  # type: ignore[union-attr]
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _read_weight(self, state_dict: dict[str, Any], prefix: str) -> QuantizedTensor | None:
        """Takes the weight out of a state dict, in this layer's layout. None: it has none."""
        shape = torch.Size((self.out_features, self.in_features))
        if (entry := state_dict.get(prefix + "weight")) is None and prefix + "codes" not in state_dict:
            return None
        if entry is None or not entry.is_floating_point():
            return pack_as(read_codes(self, shape, state_dict, prefix), self.layout)
        del state_dict[prefix + "weight"]
        if entry.shape != (expected := shape[::-1] if self._was_conv1d else shape):
            raise ValueError(f"it has shape {list(entry.shape)}; expected {list(expected)}")
        return pack_as(quantize(entry.T if self._was_conv1d else entry, self.spelling), self.layout)

    def _settings_for(self, weight: QuantizedTensor) -> LinearSettings:
        """A named input format and back end stay. Raises an UnsupportedError if they cannot."""
        old = self.settings
        if weight.spelling == self.spelling:
            return old
        return choose_settings(
            weight.operands()[3:], self.weight_dtype, running_device(self.codes, old.backend),
            bias=self.bias is not None, input_format=AUTO if old.automatic else old.input_format,
            accumulate=old.accumulate, backend=old.backend,
        )  # fmt: skip

    def _prepare_for(
        self, weight: QuantizedTensor, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any]
    ) -> bool:
        """Puts the weight where `nn.Module` will copy it from. True: it took new parameters to hold it."""
        if self.codes.is_meta and not metadata.get("assign_to_params_buffers"):
            raise ValueError("the layer is offloaded or has no data; load before offloading, or with assign")
        state_dict.update(stored_parts(weight, prefix))
        own, given = (
            (each.spelling, each.layout, [part.shape for part in each.parts.values()])
            for each in (self._bits(), weight)
        )
        if own == given and self.layout != RESIDENT:
            return False
        with torch.inference_mode(self.codes.is_inference()):
            copies = [part.to(self.codes.device, copy=True) for part in weight.parts.values()]
            self.set_weight(weight._holding(copies, weight.layout, weight.buffers))
        return True

    def extra_repr(self) -> str:
        """Adds the formats to `nn.Linear`'s description."""
        return f"{super().extra_repr()}, weight={self.spelling}, input={self.settings.input_format}"
