"""transformers' attention interface. Importing this registers narrowbit with it."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import create_position_bias_mask, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from narrowbit.layers.attention import attend_with
from narrowbit.layers.settings import AttentionSettings
from narrowbit.ops.fallback import attend_in_pytorch

IMPLEMENTATION = "narrowbit"


class InterfaceSettings(AttentionSettings):
    """Settings whose unpickling imports this module, so that a loaded model finds the implementation."""


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    settings = getattr(module, "narrowbit_attention", None)
    sinks, softcap = options.get("s_aux"), options.get("softcap")
    if settings is None and sinks is None and softcap is None:
        # A skipped module, or another model that shares the configuration.
        return sdpa_attention_forward(  # type: ignore[no-any-return]
            module, query, key, value, attention_mask, dropout, scaling, is_causal, **options
        )
    if options.get("output_attentions"):
        raise ValueError("output_attentions needs model.set_attn_implementation('eager')")

    # The mask is left out when it would be plainly causal. An `if` keeps the flag a bool when compiling.
    wants_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = False
    if wants_causal and attention_mask is None and query.shape[2] > 1:
        causal = True
    if (bias := options.get("position_bias")) is not None:
        attention_mask, causal = create_position_bias_mask(bias, attention_mask, causal, query, key), False
    if sinks is not None:
        sinks = sinks.float().reshape(-1)

    out = None
    if settings is not None:
        out = attend_with(
            settings,
            query,
            key,
            value,
            attention_mask,
            dropout,
            causal,
            scaling,
            True,
            sinks=sinks,
            softcap=softcap,
        )
    if out is None:
        out = attend_in_pytorch(
            query, key, value, attention_mask, sinks, causal, scaling, True, softcap, dropout
        )
    return out.transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attention)
# Without a mask function under the same name, transformers drops padding.
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
