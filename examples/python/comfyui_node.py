"""A ComfyUI node that runs a model's attention on narrowbit. Copy this file into custom_nodes/."""

import functools

import narrowbit as nb


def attend(
    recipe,
    original,
    q,
    k,
    v,
    heads,
    mask=None,
    attn_precision=None,
    skip_reshape=False,
    skip_output_reshape=False,
    **options,
):
    """ComfyUI's attention hook. Tensors are [batch, tokens, heads * dim] unless a flag skips that."""
    query, key, value = (
        x if skip_reshape else x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v)
    )
    per_head = mask[:, None] if mask is not None and mask.ndim == 3 else mask
    try:
        out = nb.attention(
            query, key, value, per_head, scale=options.get("scale"), enable_gqa=True, recipe=recipe
        )
    except nb.UnsupportedError:
        flags = {"skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape}
        return original(q, k, v, heads, mask=mask, attn_precision=attn_precision, **flags, **options)
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


class NarrowbitAttention:
    CATEGORY = "model_patches"
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "recipe": (["auto", "exact", "int8", "fp8", "mxfp8"],)}}

    def patch(self, model, recipe):
        model = model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = functools.partial(
            attend, recipe
        )
        return (model,)


NODE_CLASS_MAPPINGS = {"NarrowbitAttention": NarrowbitAttention}
