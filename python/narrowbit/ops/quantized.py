"""Quantized tensors: making, moving and packing them."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils import _pytree

from narrowbit import _C, private
from narrowbit.errors import UnsupportedError, allow_tensors, require_choice, require_tensors
from narrowbit.ops import operators
from narrowbit.ops.formats import DEFAULT_GROUP_SIZE, parse
from narrowbit.ops.storage import DTYPES, EXTRA_PARTS, PLAIN, RESIDENT, SCALE_TYPES, geometry

CUDA_BACKENDS = ("cuda", "cudnn", "cublaslt")
BACKENDS = (None, *CUDA_BACKENDS, "vulkan", "cpu")
_GROUPED = ("int8_group", "int4_group", "uint4_group")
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
    """Codes, scales and, in some formats, offsets or a tensor scale, that stand for a tensor of `shape`.

    The constructor takes bytes from elsewhere, and checks their types and shapes. A format's group size, and
    the type of its scales and offsets, are read off the scales where it has that choice. With `hadamard`, the
    codes are those of the turned tensor, and `dequantize` turns them back.
    """

    __slots__ = ("buffers", "data", "layout", "offsets", "scales", "shape", "spelling", "tensor_scale")
    data: Tensor
    scales: Tensor
    offsets: Tensor | None
    tensor_scale: Tensor | None
    spelling: str
    """The format, its group size, the type of its scales and its `hadamard` in one word."""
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
        *,
        offsets: Tensor | None = None,
        tensor_scale: Tensor | None = None,
    ) -> None:
        require_tensors(data=data, scales=scales)
        allow_tensors(offsets=offsets, tensor_scale=tensor_scale)
        if not isinstance(shape, Sequence) or len(shape) == 0 or min(shape) < 0:
            raise ValueError(f"shape is {shape!r}; expected one or more sizes, none negative")
        if data.shape[:-1] != tuple(shape[:-1]):
            raise ValueError(f"data has shape {list(data.shape)}; expected the leading axes of {list(shape)}")
        if group_size is None:
            group_size = _infer_group_size(format, shape, scales)
        parsed = parse(format, group_size, hadamard)
        if parsed.name in _GROUPED and parsed.scale_type is None:
            parsed = parsed._replace(scale_type=SCALE_TYPES.get(scales.dtype))
        if tensor_scale is not None and tensor_scale.ndim < 2:
            tensor_scale = tensor_scale.reshape(-1, 1)
        self.spelling, self.shape, self.layout, self.buffers = parsed.spelling, torch.Size(shape), PLAIN, None
        self.data, self.scales = data.detach().resolve_neg(), _dense(scales)
        self.offsets = None if offsets is None else _dense(offsets)
        self.tensor_scale = None if tensor_scale is None else _dense(tensor_scale)
        if operators.is_direct(*self.parts.values()):
            _C.validate(*self.operands(), self.offsets, self.tensor_scale)

    @classmethod
    def from_parts(cls, parts: Mapping[str, Tensor], format: str, shape: Sequence[int]) -> Self:
        """The inverse of `parts`, with the constructor's checks."""
        expected = {"data", "scales", *geometry(format).extra_parts}
        if set(parts) != expected:
            raise ValueError(f"parts has {sorted(parts)}; expected {sorted(expected)} for {format}")
        extra = {name: parts.get(name) for name in EXTRA_PARTS}
        return cls(parts["data"], parts["scales"], format, shape, None, None, **extra)

    @classmethod
    def of_parts(
        cls,
        parts: Mapping[str, Tensor],
        spelling: str,
        shape: torch.Size,
        layout: str = PLAIN,
        buffers: VulkanBuffers | None = None,
    ) -> Self:
        """As `unchecked`, from parts by name."""
        return cls.unchecked(
            parts["data"], parts["scales"], spelling, shape, DEFAULT_GROUP_SIZE, layout, buffers,
            parts.get("offsets"), parts.get("tensor_scale"),
        )  # fmt: skip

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
        offsets: Tensor | None = None,
        tensor_scale: Tensor | None = None,
    ) -> Self:
        """Wraps parts that narrowbit made. Kernels still validate them."""
        self = object.__new__(cls)
        self.spelling = format if group_size == DEFAULT_GROUP_SIZE else parse(format, group_size).spelling
        self.data, self.scales, self.offsets, self.tensor_scale = data, scales, offsets, tensor_scale
        self.shape, self.layout, self.buffers = shape, layout, buffers
        return self

    def _holding(self, parts: Iterable[Tensor], layout: str, buffers: VulkanBuffers | None = None) -> Self:
        """The same kind of tensor, with others in place of its parts."""
        return self.of_parts(
            dict(zip(self.parts, parts, strict=True)), self.spelling, self.shape, layout, buffers
        )

    def operands(self) -> tuple[Tensor, Tensor, str, str, int, int, int]:
        """The tensor as a matrix, in the order that `torch.ops.narrowbit` takes one, without extra parts."""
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
        parts = {name: getattr(self, name) for name in ("data", "scales", *EXTRA_PARTS)}
        return {name: part for name, part in parts.items() if part is not None}

    @property
    def device(self) -> torch.device:
        """The device of the tensors that it can be multiplied with."""
        return self.data.device

    @property
    def nbytes(self) -> int:
        """The memory of all its parts."""
        parts = list(self.parts.values())
        if self.layout == RESIDENT:
            parts = geometry(self.spelling).allocate(torch.empty(0, device="meta"), self.shape)
        return sum(part.nbytes for part in parts)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, on the same device. They are computed on the CPU: keep this out of hot loops."""
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch.dtype, not {type(dtype).__name__}")
        if dtype == torch.float64:
            return self.dequantize().double()
        run = operators.dequantize if operators.is_direct(self.data) else torch.ops.narrowbit.dequantize
        return run(*self.operands(), self.offsets, self.tensor_scale, dtype).view(self.shape)

    def unpack(self) -> Self:
        """The same values in the format's plain layout."""
        if self.layout == PLAIN:
            return self
        run = operators.unpack if operators.is_direct(self.data) else torch.ops.narrowbit.unpack
        data, *others = run(*self.operands(), self.offsets, self.tensor_scale)
        return self._holding([data.view(*self.shape[:-1], data.shape[-1]), *others], PLAIN)

    def to(self, device: torch.device | str | int) -> Self:
        """The same values on another device, in a layout that it reads."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device must name a device, not be a {type(device).__name__}")
        source = self if torch.device(device).type == "cpu" else self.unpack()
        return source._holding(
            [part.to(device) for part in source.parts.values()], source.layout, source.buffers
        )

    def cpu(self) -> Self:
        """The same values on the CPU."""
        return self.to("cpu")

    def cuda(self) -> Self:
        """The same values on the current GPU."""
        return self.to("cuda")

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        slots: dict[str, Any] = dict.fromkeys(EXTRA_PARTS) | state[1]
        if "format" in slots:  # pickled by 0.1.0
            slots["spelling"] = parse(slots.pop("format"), slots.pop("group_size")).spelling
        for name, value in slots.items():
            setattr(self, name, value)

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.spelling}, {list(self.shape)}, {self.layout}, {self.device})"


def _description(q: QuantizedTensor) -> tuple[Any, ...]:
    return tuple(q.parts), q.spelling, q.shape, q.layout, q.buffers


_pytree.register_pytree_node(
    QuantizedTensor,
    lambda q: (list(q.parts.values()), _description(q)),
    lambda parts, rest: QuantizedTensor.of_parts(dict(zip(rest[0], parts, strict=True)), *rest[1:]),
    serialized_type_name="narrowbit.QuantizedTensor",
    flatten_with_keys_fn=lambda q: (
        [(_pytree.GetAttrKey(name), part) for name, part in q.parts.items()],
        _description(q),
    ),
)


def _dense(part: Tensor) -> Tensor:
    return part.detach().resolve_neg().contiguous()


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
        format: The name of a format, such as "fp8_row" or "int4_group". A group size and a 16-bit type for
            scales and offsets may follow the name of one that has groups, as in "uint4_group:64+bf16".
        amax_limit: Caps the magnitude that a scale is taken from.
        scale_rule: For the MX formats: "floor", "even" or "ceil".
        group_size: For int8_group, int4_group and uint4_group: 32, 64 or 128.
        hadamard: Turns each run of this many elements by the orthonormal Hadamard matrix before rounding,
            which spreads outliers: 32, 64, 128 or 256. It must divide the last size.
        scales: Scales to use, in place of measured ones. Not for uint4_group or nvfp4.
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
    data, scales, *more = run(input, spelling, DEFAULT_GROUP_SIZE, amax_limit, scale_rule, scales, backend)
    extra = {_extra_part(spelling): part for part in more}
    return QuantizedTensor.of_parts({"data": data, "scales": scales, **extra}, spelling, input.shape)


@private.constant_under_dynamo
def _extra_part(spelling: str) -> str:
    return geometry(spelling).extra_parts[0]


def _concrete(size: Any) -> Any:
    """A symbolic integer's value. Anything else is left as it is."""
    return operator.index(size) if isinstance(size, int) and not isinstance(size, bool) else size


def pack(weight: QuantizedTensor, backend: str | None = None) -> QuantizedTensor:
    """Gives a weight the layout and device that a back end's kernels read. Do it once per weight.

    Args:
        weight: A quantized matrix, or a stack of experts' matrices, plain or packed.
        backend: None takes the best for the weight's device.
    """
    if not isinstance(weight, QuantizedTensor):
        raise TypeError(f"weight must be a QuantizedTensor, not {type(weight).__name__}")
    if len(weight.shape) not in (2, 3):
        raise ValueError(f"weight has shape {list(weight.shape)}; expected two or three dimensions")
    require_choice("backend", backend, BACKENDS)
    if backend is None:
        backend = "cuda" if weight.data.is_cuda else "vulkan" if weight.layout == RESIDENT else "cpu"

    if backend in CUDA_BACKENDS:
        if not torch.cuda.is_available():
            raise UnsupportedError(f"backend is {backend!r}, but PyTorch finds no CUDA device")
        weight = weight.to(weight.device if weight.data.is_cuda else "cuda")
        return weight._holding([part.contiguous() for part in weight.parts.values()], PLAIN)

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
    parts = [weight.data.new_empty(shape, dtype=DTYPES[dtype]) for dtype, shape in stored]
    if weight.tensor_scale is not None:  # it may have one for each row
        parts[2] = torch.empty_like(weight.tensor_scale, dtype=torch.float32)
    packed = weight._holding(parts, layout)
    extra = weight.offsets, weight.tensor_scale, packed.offsets, packed.tensor_scale
    _C.repack(*weight.operands(), *packed.operands(), *extra)
    return packed


def _upload(weight: QuantizedTensor) -> QuantizedTensor:
    owners, tickets = zip(*(_C.upload(part.flatten(0, -2)) for part in weight.parts.values()), strict=True)
    parts = [torch.tensor([[ticket]], device="cpu") for ticket in tickets]
    if weight.tensor_scale is not None:  # its shape is needed to read it back
        parts[2] = parts[2].repeat(weight.tensor_scale.shape)
    return weight._holding(parts, RESIDENT, VulkanBuffers(*owners))
