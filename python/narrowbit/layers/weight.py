"""What code that knows only `nn.Linear` sees as a quantized layer's `weight`."""

import math
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

if TYPE_CHECKING:
    from narrowbit.layers.linear import QuantizedLinear

aten = torch.ops.aten
_RANK_LIMIT = 512
_ADVICE = "Make the change before narrowbit.optimize, or name the layer in skip."
_aliases = weakref.WeakValueDictionary[int, "WeightView"]()
"""What `data` and `detach` gave. As in PyTorch, assigning a weight's `data` leaves them the old values."""


def factorize(
    matrix: Tensor, given: Tensor, dtype: torch.dtype, *, faint: bool
) -> tuple[Tensor, Tensor] | None:
    """The thinnest factors of `dtype` whose product is `matrix`, but for the noise of rounding `given`.

    With `faint`, the matrix may be weaker than that noise. None: no factors are within the limit on the rank.
    """
    # The floor is for f32, where the factorization's own error is larger than one rounding.
    rounding = max(torch.finfo(dtype).eps / 2, 1e-5)
    allowed = rounding * given.norm()
    # Rounding spreads its noise over all directions. What stands out in one is a change, however small.
    noise = rounding / 2 * (given.norm(dim=0).max() + given.norm(dim=1).max()) if faint else math.inf
    if not (allowed + matrix.norm()).isfinite():
        return None
    generator = torch.Generator(matrix.device).manual_seed(0)
    for rank in (_RANK_LIMIT // 8, _RANK_LIMIT):
        width = min(2 * rank, *matrix.shape)
        probe = torch.randn(
            matrix.shape[1], width, generator=generator, dtype=matrix.dtype, device=matrix.device
        )
        basis = torch.linalg.qr(matrix @ torch.linalg.qr(matrix.T @ torch.linalg.qr(matrix @ probe).Q).Q).Q
        projected = basis.T @ matrix
        left, singular, right = torch.linalg.svd(projected, full_matrices=False)
        missed = (matrix - basis @ projected).square().sum()
        errors = torch.cat([singular.square(), missed[None]]).flip(0).cumsum(0).flip(0).sqrt()
        kept = max(int((errors > allowed).sum()), int((singular > noise).sum()))
        if kept <= min(rank, width):
            root = singular[:kept].sqrt()
            up, down = basis @ left[:, :kept] * root, root[:, None] * right[:kept]
            return up.to(dtype).contiguous(), down.to(dtype).contiguous()
    return None


class WeightView(Tensor):
    """A float matrix with no storage. Reads dequantize, and writes reach the layer or raise."""

    _is_hf_initialized = True  # transformers then draws no values for it
    layer: "QuantizedLinear | None"
    _read: Callable[[], Tensor]

    @staticmethod
    def __new__(cls, source: "QuantizedLinear | Tensor") -> Self:
        """Stands for a layer's weight, or for a read-only part of one."""
        self: Self
        if isinstance(source, Tensor):
            self = Tensor._make_wrapper_subclass(
                cls, source.shape, source.stride(), dtype=source.dtype, device=source.device
            )
            self.layer, self._read = None, lambda: source
        else:
            shape = source.out_features, source.in_features
            self = Tensor._make_wrapper_subclass(
                cls, shape, dtype=source.weight_dtype, device=source.codes.device
            )
            self.layer, self._read = source, source.dense_weight
        return self

    def _writable_layer(self) -> "QuantizedLinear":
        if self.layer is None:
            raise RuntimeError(f"part of a quantized weight cannot be written. {_ADVICE}")
        return self.layer

    def _alias(self) -> "WeightView":
        if self.layer is None:
            return WeightView(self._read())
        alias = WeightView(self.layer)
        _aliases[id(alias)] = alias
        return alias

    @property
    def data(self) -> Tensor:
        """Another view, so that `weight.data += change` reaches the layer."""
        return self._alias()

    @data.setter
    def data(self, value: Tensor) -> None:
        layer = self._writable_layer()
        if isinstance(value, WeightView) and value.layer is layer:
            return
        if aliases := [each for each in _aliases.values() if each.layer is layer]:
            before = self._read()
            for alias in aliases:
                alias.layer, alias._read = None, lambda: before
        layer.weight = value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear:
            named = dict(zip(("input", "weight", "bias"), args, strict=False), **kwargs)
            if isinstance(named["weight"], cls) and (layer := named["weight"].layer) is not None:
                return layer.multiply(named["input"], named.get("bias"))
        if func in (Tensor.numpy, Tensor.tolist, Tensor.__repr__, Tensor.__reduce_ex__, Tensor.__deepcopy__):
            args = (args[0]._read(), *args[1:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        target = args[0]
        if func in (aten.detach.default, aten.alias.default) and target.layer is not None:
            return target._alias()
        if func in (aten.add_.Tensor, aten.sub_.Tensor) and isinstance(target, cls):
            sign = 1 if func is aten.add_.Tensor else -1
            target._writable_layer().add_to_weight(torch.as_tensor(args[1]) * sign * kwargs.get("alpha", 1))
            return target
        if func in (aten.mul_.Tensor, aten.div_.Tensor) and isinstance(target, cls):
            target._writable_layer().weight = func(target._read(), args[1])
            return target
        if func is aten.copy_.default and isinstance(target, cls):
            target._writable_layer().weight = args[1].expand(target.shape)
            return target
        for place, argument in enumerate(func._schema.arguments):
            value = args[place] if place < len(args) else kwargs.get(argument.name)
            if argument.is_write and any(isinstance(leaf, cls) for leaf in tree_leaves(value)):
                raise RuntimeError(f"{func} cannot change a quantized weight. {_ADVICE}")

        args, kwargs = tree_map_only(cls, lambda view: view._read(), (args, kwargs))
        result = func(*args, **kwargs)
        return tree_map_only(Tensor, cls, result) if func.is_view else result
