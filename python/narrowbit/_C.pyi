"""The extension module. Arguments are positional, and the caller allocates every output.

After a function's other arguments may follow the offsets and the tensor scale of each of its matrices.
"""

from collections.abc import Callable, Sequence

from torch import Tensor, dtype

# A format, a group size, rows and columns.
_Description = tuple[str, int, int, int]
# DLPack's type code and bits, and a shape.
_Stored = tuple[tuple[int, int], tuple[int, int]]

def version() -> str: ...
def attach(
    tensor_type: type[Tensor],
    parameter_type: type[Tensor],
    is_grad_enabled: Callable[[], bool],
    dense_copy: Callable[[Tensor], Tensor],
    empty_strided_cpu: Callable[[tuple[int, ...], tuple[int, ...], dtype], Tensor],
    thread_count: Callable[[], int],
    unsupported_error: type[Exception],
    out_of_memory_error: type[Exception],
    /,
    *interceptors: Callable[[], object],
) -> None: ...
def attach_cuda(
    current_device: Callable[[], int],
    empty_strided: Callable[[tuple[int, ...], tuple[int, ...], dtype], Tensor],
    /,
) -> None: ...
def is_direct(*tensors: object) -> bool: ...
def set_observer(observer: Callable[[str, str, str, str, str, str, int], None] | None, /) -> None: ...
def storage(*description_backend: *tuple[*_Description, str | None]) -> tuple[str, *tuple[_Stored, ...]]:
    """The layout, and then each part."""

def extra_part(format: str, /) -> str | None:
    """The name of a format's third part."""

def validate(*matrix: object) -> None: ...
def repack(*source_target: object) -> None: ...
def dequantize(*matrix_out: object) -> None: ...
def quantize(input: Tensor, /, *out_amax_limit_scale_rule_scales_backend: object) -> None: ...
def transform(input: Tensor, /, *out_prologue_backend: object) -> None: ...
def linear(*operands_out: object) -> bool:
    """Takes the operator's arguments, then `out`. False: `out` cannot be written in place."""

def plain_linear(
    input: Tensor, bias: Tensor | None, /, *weight_input_format_epilogue_accumulate_backend: object
) -> Tensor | None:
    """The commonest call, with its allocation. None: it is not direct, or the bias needs adapting."""

def experts(out: Tensor, /, *operands: object) -> None: ...
def run_tool(tool: str, request: str, /) -> str: ...
def default_layer(
    device: int, type_code: int, bits: int, weight_format: str | None, backend: str | None, /
) -> tuple[str, str | None, str, int]:
    """The weight's and the input's format, `accumulate`, and the most rows that stay floats.

    `device` is a CUDA device's index, or -1 for the CPU.
    """

def default_hadamard(columns: int, /) -> int: ...
def check_linear(
    device: int, type_code: int, bits: int, rows: int, /, *weight_bias_input_format_accumulate_backend: object
) -> None:
    """Raises what such a call would raise, and needs no memory."""

def attention(out: Tensor, lse: Tensor | None, /, *operands: object) -> None: ...
def attention_of_texts(out: Tensor, lse: Tensor | None, /, *operands: object) -> None: ...
def append(*operands: object) -> None: ...
def rotate(input: Tensor, out: Tensor, /, *rotation: object) -> None: ...
def merge(
    out: Tensor, lse: Tensor, outputs: Sequence[Tensor], lses: Sequence[Tensor], backend: str | None, /
) -> None: ...
def upload(matrix: Tensor, /) -> tuple[object, int]:
    """Copies to the Vulkan device. Returns the buffer's owner and its ticket."""

def download(ticket: Tensor, out: Tensor, /) -> None: ...
