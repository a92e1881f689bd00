"""Attention over tokens that are spread across ranks: each holds a run of them, in rank order."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from narrowbit.errors import require_tensors
from narrowbit.ops.functional import attention, merge_attention
from narrowbit.ops.storage import FLOATS

_HEADS, _TOKENS = 1, 2
_PARTS_PER_MERGE = 8  # each merge rounds once; each waiting part costs an output's memory


def _token_counts(
    query: Tensor, key: Tensor, value: Tensor, group: dist.ProcessGroup | None
) -> tuple[list[int], list[int]]:
    """Every rank's queries and keys. All ranks see a fault in any rank's shapes, so none is left waiting."""
    require_tensors(query=query, key=key, value=value)
    mine = [
        [
            *(tensor.shape if tensor.ndim == 4 else [-1] * 4),
            FLOATS.index(tensor.dtype) if tensor.dtype in FLOATS else -1,
        ]
        for tensor in (query, key, value)
    ]
    gathered = torch.empty(dist.get_world_size(group) * 3, 5, dtype=torch.int64, device=query.device)
    dist.all_gather_into_tensor(gathered, torch.tensor(mine, device=query.device), group)
    shapes, dtypes = gathered.cpu().view(-1, 3, 5).tensor_split([4], 2)
    if (dtypes < 0).any() or (dtypes != dtypes[0, 0]).any():
        raise TypeError(
            f"query, key and value are {query.dtype}, {key.dtype} and {value.dtype} on this rank;"
            " expected one of bf16, f16 and f32, the same on every rank"
        )
    others = shapes[:, :, [0, 1, 3]]
    if (shapes < 0).any() or (others != others[0]).any() or (shapes[:, 1, :3] != shapes[:, 2, :3]).any():
        raise ValueError(
            f"query, key and value have shapes {shapes.tolist()} by rank;"
            " expected [batch, heads, tokens, dim], differing only in tokens"
        )
    return shapes[:, 0, _TOKENS].tolist(), shapes[:, 1, _TOKENS].tolist()


def _exchange(
    parts: Sequence[Tensor], axis: int, sizes: Sequence[int], group: dist.ProcessGroup | None
) -> Tensor:
    """Sends part i to rank i, and joins the parts that arrive along `axis`, where they have `sizes`."""
    own = parts[dist.get_rank(group)].shape
    shapes = [(*own[:axis], size, *own[axis + 1 :]) for size in sizes]
    outgoing, incoming = [part.numel() for part in parts], [math.prod(shape) for shape in shapes]
    sent, received = parts[0].new_empty(sum(outgoing)), parts[0].new_empty(sum(incoming))
    for room, part in zip(torch.split(sent, outgoing), parts, strict=True):
        room.view(part.shape).copy_(part.detach())
    dist.all_to_all_single(received, sent, incoming, outgoing, group)
    return torch.cat(
        [part.view(shape) for part, shape in zip(torch.split(received, incoming), shapes, strict=True)], axis
    )


def ulysses_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    group: dist.ProcessGroup | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Trades tokens for heads, attends, and trades back. Returns the rows of this rank's queries.

    Args:
        query: [batch, heads, this rank's queries, dim]. The ranks must divide the heads.
        key: [batch, kv_heads, this rank's keys, dim].
        value: [batch, kv_heads, this rank's keys, value_dim].
        attn_mask: The whole mask, over all ranks' tokens.
        group: None is the default group.
        sinks: One for each of all the heads.
        return_lse: Also returns the LSE of this rank's queries.
        options: As `narrowbit.attention` takes them, about the whole sequence.
    """
    queries, keys = _token_counts(query, key, value, group)
    ranks, rank, heads, kv_heads = len(queries), dist.get_rank(group), query.shape[_HEADS], key.shape[_HEADS]
    if heads % ranks or heads % kv_heads:
        raise ValueError(
            f"query has {heads} heads; expected a multiple of the {ranks} ranks and of key's {kv_heads}"
        )
    if (repeats := ranks // math.gcd(ranks, kv_heads)) > 1:
        key, value = (part.repeat_interleave(repeats, _HEADS) for part in (key, value))
    if attn_mask is not None and attn_mask.ndim > 2 and attn_mask.shape[-3] > 1:
        attn_mask = attn_mask.tensor_split(ranks, -3)[rank]

    whole = [
        _exchange(part.tensor_split(ranks, _HEADS), _TOKENS, counts, group)
        for part, counts in ((query, queries), (key, keys), (value, keys))
    ]
    own_sinks = None if sinks is None else sinks.tensor_split(ranks)[rank]
    out, lse = attention(whole[0], whole[1], whole[2], attn_mask, sinks=own_sinks, return_lse=True, **options)

    def trade_back(result: Tensor) -> Tensor:
        return _exchange(torch.split(result, queries, _TOKENS), _HEADS, [heads // ranks] * ranks, group)

    return (trade_back(out), trade_back(lse)) if return_lse else trade_back(out)


def _pass_on(
    held: Sequence[Tensor], tokens: int, group: dist.ProcessGroup | None
) -> tuple[list[Tensor], list[Any]]:
    """Starts sending `held` to the next rank, and receiving the previous rank's, which has `tokens`."""
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    arriving = [part.new_empty(*part.shape[:_TOKENS], tokens, part.shape[-1]) for part in held]
    transfers = [
        dist.P2POp(operation, part, group=group, group_peer=(rank + step) % ranks)
        for operation, parts, step in ((dist.isend, held, 1), (dist.irecv, arriving, -1))
        for part in parts
    ]
    return arriving, dist.batch_isend_irecv(transfers)


def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    recipe: str = "exact",
    softcap: float | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Passes keys and values around the ranks while attending, and joins the parts by their LSEs.

    The arguments are `narrowbit.attention`'s, with this rank's tokens. There may be any number of heads.
    Causal attention needs as many queries as keys on each rank.
    """
    queries, keys = _token_counts(query, key, value, group)
    if is_causal and queries != keys:
        raise ValueError(f"is_causal needs as many queries as keys on each rank, not {queries} and {keys}")
    ranks, rank = len(keys), dist.get_rank(group)
    held = [key.detach().contiguous(), value.detach().contiguous()]
    parts: list[tuple[Tensor, Tensor]] = []
    for step in range(ranks):
        owner, last = (rank - step) % ranks, step == ranks - 1
        arriving, transfers = (held, []) if last else _pass_on(held, keys[owner - 1], group)
        if not is_causal or owner <= rank:
            parts.append(attention(
                query, held[0], held[1], is_causal=is_causal and owner == rank, scale=scale,
                enable_gqa=enable_gqa, recipe=recipe, softcap=softcap, return_lse=True, backend=backend,
            ))  # fmt: skip
        if len(parts) == _PARTS_PER_MERGE or (last and len(parts) > 1):
            parts = [merge_attention([out for out, _ in parts], [lse for _, lse in parts])]
        for transfer in transfers:
            transfer.wait()
        held = arriving
    return parts[0] if return_lse else parts[0][0]
