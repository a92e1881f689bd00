"""transformers' continuous batching, as in `generate_batch`. Importing this registers our attention for it.

A batch in which every request decodes is a paged step like `generate`'s, on the library's own pages. In any
other batch the library gathers each request's keys, and the requests are packed texts.
"""

import copy
import inspect
from typing import Any

import transformers
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import Cache

from narrowbit import private
from narrowbit.errors import UnsupportedError
from narrowbit.generate.fixed_cache import PagedLayer
from narrowbit.generate.paged import NewTokens, Pages, attend, paged_step, plain_mask
from narrowbit.integrations.transformers_names import IMPLEMENTATION, OPTIMIZED
from narrowbit.layers.attention import current_recipe
from narrowbit.layers.settings import AUTO, AttentionSettings
from narrowbit.ops.texts import attention_varlen

_CONFIG = "continuous_batching_config"
_PAGE_TOKENS = 16  # a page holds a multiple of this
_NAMES = (IMPLEMENTATION, OPTIMIZED)
# In later versions of transformers the models update the pages themselves, and a manager takes no attention
# of another library's unless its name has "flash" in it.
_MODELS_UPDATE = "paged|sdpa" not in AttentionInterface()
_PREFIX = "flash|" if _MODELS_UPDATE else "paged|"
# No other attention can read the library's cache under our name, so even a skipped module's is ours.
_UNMARKED = AttentionSettings(AUTO)


def _attention(
    module: nn.Module, query: Tensor, key: Any, value: Any, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    settings = getattr(module, "narrowbit_attention", _UNMARKED)
    if isinstance(key, NewTokens):
        return attend(settings, query, key, attention_mask, options), None
    if "read_index" not in options:
        raise UnsupportedError("the model is set to continuous batching, whose manager must be stopped first")
    bounds, sinks = options["cu_seq_lens_k"], options.get("s_aux")
    if _MODELS_UPDATE:
        key, value = key[0].transpose(0, 1), value[0].transpose(0, 1)
        longest, window = (
            (options["max_length_q"], options["max_length_k"]),
            options.get("sliding_window") or 1,
        )
    else:
        cache, layer = options["cache"], module.layer_idx
        key, value = cache.update(key, value, layer, options["read_index"], options["write_index"])
        longest, window = (options["max_seqlen_q"], options["max_seqlen_k"]), cache.sliding_windows[layer]
        if isinstance(bounds, dict):
            kind = "full_attention" if window == 1 else "sliding_attention"  # 1 stands for no window
            bounds, longest = bounds[kind], (longest[0], longest[1][kind])
    out = attention_varlen(
        query[0].transpose(0, 1), key, value, options["cu_seq_lens_q"], bounds, *longest,
        is_causal=True, scale=options.get("scaling"),
        window=None if window == 1 else (window - 1, None),
        sinks=None if sinks is None else sinks.float().reshape(-1), softcap=options.get("softcap"),
        recipe=current_recipe() or settings.recipe, backend=settings.backend,
    )  # fmt: skip
    return out[None], None


class _Decoding:
    """Stands for the model in a manager, and gives each decoding request a row of its own."""

    def __init__(self, model: Any) -> None:
        vars(self)["_model"] = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)

    def __call__(self, **batch: Any) -> Any:
        if "read_index" not in batch:  # the library is only finding the sizes of the keys
            name = private.attention_name(self._model)
            try:
                private.switch_attention(self._model, name.removeprefix(_PREFIX))
                return self._model(**batch)
            finally:
                private.switch_attention(self._model, name)
        if not vars(pool := batch["cache"]).get("narrowbit_is_cleared"):
            # The library warms up on pages that it never wrote, and sampling refuses a NaN.
            pool.narrowbit_is_cleared = True
            for pages in [pool.cache_tensor] if _MODELS_UPDATE else (*pool.key_cache, *pool.value_cache):
                pages.zero_()
        if batch.get("block_table") is None:
            return self._model(**batch)
        cache = _paged_cache(pool, batch["block_table"], batch["cu_seq_lens_k"].diff())
        rows = {name: batch[name].view(-1, 1).long() for name in ("input_ids", "position_ids")}
        with paged_step(takes_windows=True):
            output = self._model(**rows, past_key_values=cache, use_cache=True)
        logits = output.logits.transpose(0, 1)
        return type(output)(
            logits=logits[:, batch["logits_to_keep"]] if "logits_to_keep" in batch else logits
        )


def _paged_cache(pool: Any, tables: Tensor, lengths: Tensor) -> Any:
    """The rows that only fill the batch have no tokens, and -1 for each page."""
    size, seen, layers = pool.block_size, (lengths[0] - 1).clamp_min(0), []
    for _, (group, number) in sorted(pool.layer_index_to_group_indices.items()):
        keys, values = (each[number].unflatten(0, (-1, size)) for each in (pool.key_cache, pool.value_cache))
        pages = Pages(keys, values, None, None, tables[group], lengths, None)
        layers.append(PagedLayer(pages, False, seen, tables.shape[-1] * size))
    return Cache(layers=layers)


def make_manager(model: Any, replays: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The model's `init_continuous_batching`, with the path that it keeps for FlashAttention."""
    make = type(model).init_continuous_batching.__get__(model)
    if (name := private.attention_name(model).removeprefix(_PREFIX)) not in _NAMES:
        return make(*args, **kwargs)
    given, pages = inspect.signature(make).bind(*args, **kwargs).arguments, 0
    if (resolve := private.batching_defaults()) is not None:
        texts = given.get("generation_config") or model.generation_config
        config = (
            given.get(_CONFIG) or getattr(texts, _CONFIG, None) or transformers.ContinuousBatchingConfig()
        )
        # The later versions' keys and values are overlapping views of one tensor, which no call may write.
        if (
            not _MODELS_UPDATE
            and getattr(config, "block_size", None)
            and config.block_size % _PAGE_TOKENS == 0
        ):
            pages = resolve(copy.copy(config), given.get("workload_hints")).max_blocks_per_request
        # The library would refuse a table of pages to any attention but FlashAttention.
        given[_CONFIG] = config = copy.copy(config)
        config.max_blocks_per_request = 0
        if config.use_cuda_graph is None and model.device.type == "cuda":
            # Batches with prompts seldom have the same sizes twice.
            config.use_cuda_graph = (False, replays and pages > 0)
    try:
        private.switch_attention(model, _PREFIX + name)
        manager = make(**given)
    except BaseException:
        private.switch_attention(model, name)
        raise
    private.restore_attention_on_stop(manager, name)
    private.order_batching_steps(manager)
    if resolve is not None and manager.model is model:  # and is not one that was kept from an earlier call
        getattr(manager, _CONFIG).max_blocks_per_request = pages
        manager.model = _Decoding(model)
    return manager


for _name in _NAMES:
    AttentionInterface.register(_PREFIX + _name, _attention)
    AttentionMaskInterface.register(_PREFIX + _name, lambda *_, **options: plain_mask(options))
