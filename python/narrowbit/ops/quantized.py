"""Quantized tensors: making, moving and packing them."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils import _pytree

from narrowbit import _C
from narrowbit.errors import UnsupportedError, allow_tensors, require_choice, require_tensors
from narrowbit.ops import operators
from narrowbit.ops.storage import DEFAULT_GROUP_SIZE, DTYPES, PLAIN, RESIDENT, geometry

CUDA_BACKENDS = ("cuda", "cudnn", "cublaslt")
BACKENDS = (None, *CUDA_BACKENDS, "vulkan", "cpu")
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
    `int8_group` and `int4_group` is read off the scales.
    """

    __slots__ = ("buffers", "data", "format", "group_size", "layout", "scales", "shape")
    data: Tensor
    scales: Tensor
    format: str
    shape: torch.Size
    group_size: int
    layout: str
    buffers: VulkanBuffers | None

    def __init__(
        self, data: Tensor, scales: Tensor, format: str, shape: Sequence[int], group_size: int | None = None
    ) -> None:
        require_tensors(data=data, scales=scales)
        _require_format(format)
        if not isinstance(shape, Sequence) or len(shape) == 0 or min(shape) < 0:
            raise ValueError(f"shape is {shape!r}; expected one or more sizes, none negative")
        if group_size is None:
            group_size = _infer_group_size(format, shape, scales)
        self._fill(data.detach(), scales.detach(), format, torch.Size(shape), group_size, PLAIN, None)
        if data.shape[:-1] != self.shape[:-1]:
            raise ValueError(f"data has shape {list(data.shape)}; expected the leading axes of {list(shape)}")
        if operators.is_direct(self.data.resolve_neg(), self.scales.resolve_neg()):
            _C.validate(*self.operands())
        self.data, self.scales = self.data.resolve_neg(), self.scales.resolve_neg().contiguous()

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
        self._fill(data, scales, format, shape, group_size, layout, buffers)
        return self

    def _fill(self, *parts: Any) -> None:
        self.data, self.scales, self.format, self.shape, self.group_size, self.layout, self.buffers = parts

    def _holding(
        self, data: Tensor, scales: Tensor, layout: str, buffers: VulkanBuffers | None = None
    ) -> Self:
        return self.unchecked(data, scales, self.format, self.shape, self.group_size, layout, buffers)

    def operands(self) -> tuple[Tensor, Tensor, str, str, int, int, int]:
        """The tensor as a matrix, in the order that `torch.ops.narrowbit` takes one."""
        shape = self.shape
        rows = shape[0] if len(shape) == 2 else math.prod(shape[:-1])
        return self.data, self.scales, self.layout, self.format, self.group_size, rows, shape[-1]

    @property
    def device(self) -> torch.device:
        """The device of the tensors that it can be multiplied with."""
        return self.data.device

    @property
    def nbytes(self) -> int:
        """The memory of the codes and scales."""
        if self.layout != RESIDENT:
            return self.data.nbytes + self.scales.nbytes
        parts = geometry(self.format, self.group_size).allocate(torch.empty(0, device="meta"), self.shape)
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
        group = f", group_size={self.group_size}" if self.format in _GROUPED else ""
        return f"QuantizedTensor({self.format}{group}, {list(self.shape)}, {self.layout}, {self.device})"


_pytree.register_pytree_node(
    QuantizedTensor,
    lambda q: ([q.data, q.scales], (q.format, q.shape, q.group_size, q.layout, q.buffers)),
    lambda parts, rest: QuantizedTensor.unchecked(*parts, *rest),
    serialized_type_name="narrowbit.QuantizedTensor",
    flatten_with_keys_fn=lambda q: (
        [(_pytree.GetAttrKey("data"), q.data), (_pytree.GetAttrKey("scales"), q.scales)],
        (q.format, q.shape, q.group_size, q.layout, q.buffers),
    ),
)


def _require_format(format: object) -> None:
    if not isinstance(format, str):
        raise TypeError(f"format must be a format's name, not {type(format).__name__}")


def _infer_group_size(format: str, shape: Sequence[int], scales: Tensor) -> int:
    # Two sizes give the same count only when both span the whole row.
    if format in _GROUPED and scales.ndim == 2:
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
        scales: Scales to use, in place of measured ones.
        backend: The back end that must run the call. None takes the best.
    """
    require_tensors(input=input)
    _require_format(format)
    if input.ndim == 0:
        raise ValueError("input has no dimensions; expected at least one")
    if input.requires_grad:
        input = input.detach()
    if scales is not None:
        allow_tensors(scales=scales)
        scales = scales.detach()
    if not isinstance(group_size, int):
        raise TypeError(f"group_size must be an integer, not {type(group_size).__name__}")
    group_size = operator.index(group_size)  # makes a symbolic one concrete
    run = operators.quantize if operators.is_direct(input, scales) else torch.ops.narrowbit.quantize
    data, scales = run(input, format, group_size, amax_limit, scale_rule, scales, backend)
    return QuantizedTensor.unchecked(data, scales, format, input.shape, group_size)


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
