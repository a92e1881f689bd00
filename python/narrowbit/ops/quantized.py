"""Quantized tensors: making, moving and packing them."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils import _pytree

from narrowbit import _C
from narrowbit.errors import UnsupportedError, allow_tensors, require_choice, require_tensors
from narrowbit.ops import operators
from narrowbit.ops.formats import DEFAULT_GROUP_SIZE, parse
from narrowbit.ops.storage import DTYPES, PLAIN, RESIDENT, geometry

CUDA_BACKENDS = ("cuda", "cudnn", "cublaslt")
BACKENDS = (None, *CUDA_BACKENDS, "vulkan", "cpu")
_PARTS = ("data", "scales")
_GROUPED = ("int8_group", "int4_group")
_GROUP_SIZES = (DEFAULT_GROUP_SIZE, 64, 32)


class VulkanBuffers:
    """Keeps a weight's buffers on the Vulkan device. They never change, so copies share them."""

    def __init__(self, *owners: object) -> None:
        self._owners = owners

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> Any:
        raise TypeError("a weight on the Vulkan device cannot be pickled: use unpack() or narrowbit.save")


class QuantizedTensor:
    """Codes and scales, whose product is a tensor of `shape`.

    The constructor takes bytes from elsewhere, and checks their types and shapes. The group size of
    `int8_group` and `int4_group` is read off the scales. With `hadamard`, the codes are those of the turned
    tensor, and `dequantize` turns them back.
    """

    __slots__ = ("buffers", "data", "layout", "scales", "shape", "spelling")
    data: Tensor
    scales: Tensor
    spelling: str
    """The format, its group size and its `hadamard` in one word."""
    shape: torch.Size
    layout: str
    buffers: VulkanBuffers | None

    def __init__(
        self,
        data: Tensor,
        scales: Tensor,
        format: str,
        shape: Sequence[int],
        group_size: int | None = None,
        hadamard: int | None = None,
    ) -> None:
        require_tensors(data=data, scales=scales)
        if not isinstance(shape, Sequence) or len(shape) == 0 or min(shape) < 0:
            raise ValueError(f"shape is {shape!r}; expected one or more sizes, none negative")
        if group_size is None:
            group_size = _infer_group_size(format, shape, scales)
        spelling = parse(format, group_size, hadamard).spelling
        self._fill(data.detach(), scales.detach(), spelling, torch.Size(shape), PLAIN, None)
        if data.shape[:-1] != self.shape[:-1]:
            raise ValueError(f"data has shape {list(data.shape)}; expected the leading axes of {list(shape)}")
        if operators.is_direct(self.data.resolve_neg(), self.scales.resolve_neg()):
            _C.validate(*self.operands())
        self.data, self.scales = self.data.resolve_neg(), self.scales.resolve_neg().contiguous()

    @classmethod
    def from_parts(cls, parts: Mapping[str, Tensor], format: str, shape: Sequence[int]) -> Self:
        """The inverse of `parts`, with the constructor's checks."""
        if set(parts) != set(_PARTS):
            raise ValueError(f"parts has {sorted(parts)}; expected {sorted(_PARTS)} for {format}")
        return cls(parts["data"], parts["scales"], format, shape)

    @classmethod
    def unchecked(
        cls,
        data: Tensor,
        scales: Tensor,
        format: str,
        shape: torch.Size,
        group_size: int = DEFAULT_GROUP_SIZE,
        layout: str = PLAIN,
        buffers: VulkanBuffers | None = None,
    ) -> Self:
        """Wraps parts that narrowbit made. Kernels still validate them."""
        self = object.__new__(cls)
        spelling = format if group_size == DEFAULT_GROUP_SIZE else parse(format, group_size).spelling
        self._fill(data, scales, spelling, shape, layout, buffers)
        return self

    def _fill(self, *parts: Any) -> None:
        self.data, self.scales, self.spelling, self.shape, self.layout, self.buffers = parts

    def _holding(
        self, data: Tensor, scales: Tensor, layout: str, buffers: VulkanBuffers | None = None
    ) -> Self:
        return self.unchecked(data, scales, self.spelling, self.shape, layout=layout, buffers=buffers)

    def operands(self) -> tuple[Tensor, Tensor, str, str, int, int, int]:
        """The tensor as a matrix, in the order that `torch.ops.narrowbit` takes one."""
        shape = self.shape
        rows = shape[0] if len(shape) == 2 else math.prod(shape[:-1])
        return self.data, self.scales, self.layout, self.spelling, DEFAULT_GROUP_SIZE, rows, shape[-1]

    @property
    def format(self) -> str:
        """The format's name alone. To build the tensor again, keep `spelling`."""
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
    def parts(self) -> dict[str, Tensor]:
        """The tensors that hold it, by name."""
        return {name: getattr(self, name) for name in _PARTS}

    @property
    def device(self) -> torch.device:
        """The device of the tensors that it can be multiplied with."""
        return self.data.device

    @property
    def nbytes(self) -> int:
        """The memory of the codes and scales."""
        if self.layout != RESIDENT:
            return self.data.nbytes + self.scales.nbytes
        parts = geometry(self.spelling).allocate(torch.empty(0, device="meta"), self.shape)
        return sum(part.nbytes for part in parts)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """`code * scale`, on the same device. It is computed on the CPU: keep it out of hot loops."""
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch.dtype, not {type(dtype).__name__}")
        if dtype == torch.float64:
            return self.dequantize().double()
        run = operators.dequantize if operators.is_direct(self.data) else torch.ops.narrowbit.dequantize
        return run(*self.operands(), dtype).view(self.shape)

    def unpack(self) -> Self:
        """The same values in the format's plain layout."""
        if self.layout == PLAIN:
            return self
        run = operators.unpack if operators.is_direct(self.data) else torch.ops.narrowbit.unpack
        data, scales = run(*self.operands())
        return self._holding(data.view(*self.shape[:-1], data.shape[-1]), scales, PLAIN)

    def to(self, device: torch.device | str | int) -> Self:
        """The same values on another device, in a layout that it reads."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device must name a device, not be a {type(device).__name__}")
        source = self if torch.device(device).type == "cpu" else self.unpack()
        return source._holding(
            source.data.to(device), source.scales.to(device), source.layout, source.buffers
        )

    def cpu(self) -> Self:
        """The same values on the CPU."""
        return self.to("cpu")

    def cuda(self) -> Self:
        """The same values on the current GPU."""
        return self.to("cuda")

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.spelling}, {list(self.shape)}, {self.layout}, {self.device})"


def _description(q: QuantizedTensor) -> tuple[Any, ...]:
    return q.spelling, q.shape, DEFAULT_GROUP_SIZE, q.layout, q.buffers


_pytree.register_pytree_node(
    QuantizedTensor,
    lambda q: (list(q.parts.values()), _description(q)),
    lambda parts, rest: QuantizedTensor.unchecked(*parts, *rest),
    serialized_type_name="narrowbit.QuantizedTensor",
    flatten_with_keys_fn=lambda q: (
        [(_pytree.GetAttrKey(name), part) for name, part in q.parts.items()],
        _description(q),
    ),
)


def _infer_group_size(format: str, shape: Sequence[int], scales: Tensor) -> int:
    # Two sizes give the same count only when both span the whole row.
    if parse(format).name in _GROUPED and ":" not in format and scales.ndim == 2:
        for size in _GROUP_SIZES:
            if (shape[-1] + size - 1) // size == scales.shape[1]:
                return size
    return DEFAULT_GROUP_SIZE


def quantize(
    input: Tensor,
    format: str,
    *,
    amax_limit: float | None = None,
    scale_rule: str | None = None,
    group_size: int = DEFAULT_GROUP_SIZE,
    hadamard: int | None = None,
    scales: Tensor | None = None,
    backend: str | None = None,
) -> QuantizedTensor:
    """Quantizes along the last axis. The result is detached from autograd.

    Args:
        input: A bf16, fp16 or fp32 tensor with at least one axis.
        format: The name of a format, such as "fp8_row" or "int4_group".
        amax_limit: Caps the magnitude that a scale is taken from.
        scale_rule: For the MX formats: "floor", "even" or "ceil".
        group_size: For int8_group and int4_group: 32, 64 or 128.
        hadamard: Turns each run of this many elements by the orthonormal Hadamard matrix before rounding,
            which spreads outliers: 32, 64, 128 or 256. It must divide the last size.
        scales: Scales to use, in place of measured ones.
        backend: The back end that must run the call. None takes the best.
    """
    require_tensors(input=input)
    if input.ndim == 0:
        raise ValueError("input has no dimensions; expected at least one")
    if input.requires_grad:
        input = input.detach()
    if scales is not None:
        allow_tensors(scales=scales)
        scales = scales.detach()
    group_size, hadamard = _concrete(group_size), _concrete(hadamard)
    spelling = parse(format, group_size, hadamard).spelling
    run = operators.quantize if operators.is_direct(input, scales) else torch.ops.narrowbit.quantize
    data, scales = run(input, spelling, DEFAULT_GROUP_SIZE, amax_limit, scale_rule, scales, backend)
    return QuantizedTensor.unchecked(data, scales, spelling, input.shape)


def _concrete(size: Any) -> Any:
    """A symbolic integer's value. Anything else is left as it is."""
    return operator.index(size) if isinstance(size, int) and not isinstance(size, bool) else size


def pack(weight: QuantizedTensor, backend: str | None = None) -> QuantizedTensor:
    """Gives a weight the layout and device that a back end's kernels read. Do it once per weight.

    Args:
        weight: A quantized matrix, plain or packed.
        backend: None takes the best for the weight's device.
    """
    if not isinstance(weight, QuantizedTensor):
        raise TypeError(f"weight must be a QuantizedTensor, not {type(weight).__name__}")
    if len(weight.shape) != 2:
        raise ValueError(f"weight has shape {list(weight.shape)}; expected two dimensions")
    require_choice("backend", backend, BACKENDS)
    if backend is None:
        backend = "cuda" if weight.data.is_cuda else "vulkan" if weight.layout == RESIDENT else "cpu"

    if backend in CUDA_BACKENDS:
        if not torch.cuda.is_available():
            raise UnsupportedError(f"backend is {backend!r}, but PyTorch finds no CUDA device")
        weight = weight.to(weight.device if weight.data.is_cuda else "cuda")
        return weight._holding(weight.data.contiguous(), weight.scales, PLAIN)

    weight = weight.cpu()
    if backend == "vulkan":
        return weight if weight.layout == RESIDENT else _upload(weight.unpack())

    description = weight.operands()[3:]
    layout, *stored = _C.storage(*description, backend)
    if layout == weight.layout:
        return weight
    weight = weight.unpack()
    if layout == PLAIN:
        return weight
    data, scales = (weight.data.new_empty(shape, dtype=DTYPES[dtype]) for dtype, shape in stored)
    _C.repack(*weight.operands(), data, scales, layout, *description)
    return weight._holding(data, scales, layout)


def _upload(weight: QuantizedTensor) -> QuantizedTensor:
    owners, tickets = zip(_C.upload(weight.data), _C.upload(weight.scales), strict=True)
    data, scales = (torch.tensor([[ticket]], device="cpu") for ticket in tickets)
    return weight._holding(data, scales, RESIDENT, VulkanBuffers(*owners))
