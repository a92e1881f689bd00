"""timm's ViT block as seven calls.

Its kernels are so short that a GPU waits for the Python of the block's twenty modules. So its forward is
repeated here, and runs only while the library's own would do nothing else.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from narrowbit.models import stand_ins
from narrowbit.models.attention import attend_with
from narrowbit.models.normed import Normed
from narrowbit.models.views import KnownCode, is_bare, is_unhooked

BLOCK = KnownCode(
    "timm.models.vision_transformer.Block", "drop_path1 ls1 attn norm1 drop_path2 ls2 mlp norm2"
)
_ATTENTION = KnownCode(
    "timm.layers.attention.Attention",
    "shape gate sigmoid qkv reshape num_heads head_dim permute unbind q_norm k_norm fused_attn F"
    " scaled_dot_product_attention training attn_drop p scale transpose resolve_self_attn_mask"
    " maybe_add_mask softmax attn_dim norm proj proj_drop",
)
_MLP = KnownCode("timm.layers.mlp.Mlp", "fc1 act drop1 norm fc2 drop2")
_IDLE = (
    ("drop_path1", "drop_path2"),
    ("gate", "q_norm", "k_norm", "attn_drop", "norm", "proj_drop"),
    ("drop1", "norm", "drop2"),
)


def _is_idle(module: Any) -> bool:
    if module is None:
        return True
    kind = type(module)
    if kind is nn.Dropout or kind.__name__ == "DropPath":
        return not (module.training and getattr(module, "p", True)) and is_unhooked(module)
    return kind is nn.Identity and is_unhooked(module)


def _add(residual: Tensor, layer: Any, input: Tensor, scale: nn.Module) -> Tensor:
    bias = layer._parameters["bias"]
    if _is_idle(scale):
        return layer.product(input, bias, residual=residual)  # type: ignore[no-any-return]
    return residual + scale(layer.product(input, bias))  # type: ignore[no-any-return]


def forward(block: nn.Module, *args: Any, **kwargs: Any) -> Tensor | None:
    """The block's result, or None if its own code must run."""
    if len(args) != 1 or any(each is not None and each is not False for each in kwargs.values()):
        return None
    (x,) = args
    children: dict[str, Any] = block._modules
    attention, mlp = children["attn"], children["mlp"]
    if not (_ATTENTION.runs(attention) and _MLP.runs(mlp) and attention.fused_attn):
        return None
    if not stand_ins.are_plain(x) or x.ndim != 3:
        return None
    for module, names in zip((block, attention, mlp), _IDLE, strict=True):
        if not all(_is_idle(module._modules.get(name)) for name in names):
            return None
    qkv, out = attention._modules["qkv"], attention._modules["proj"]
    first, second = mlp._modules["fc1"], mlp._modules["fc2"]
    if not (
        is_bare(attention) and is_bare(mlp) and all(map(stand_ins.is_bypassable, (qkv, out, first, second)))
    ):
        return None
    norms = [stand_ins.norm_of(children[name], x) for name in ("norm1", "norm2")]
    if not (norms[0] and norms[1] and (epilogue := stand_ins.epilogue_of(mlp, "act"))):
        return None

    batch, tokens, _ = x.shape
    projected = qkv.product(Normed(x, norms[0]), qkv._parameters["bias"])
    heads = (
        projected.view(batch, tokens, 3, attention.num_heads, attention.head_dim)
        .permute(2, 0, 3, 1, 4)
        .unbind()
    )
    settings = attention.__dict__.get("narrowbit_scope")
    if settings is None or (mixed := attend_with(settings, *heads)) is None:
        mixed = F.scaled_dot_product_attention(*heads)
    x = _add(x, out, mixed.transpose(1, 2).flatten(2), children["ls1"])
    hidden = first.product(Normed(x, norms[1]), first._parameters["bias"], epilogue)
    return _add(x, second, hidden, children["ls2"])
