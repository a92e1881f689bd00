"""The nodes. ComfyUI's own modules are imported only when one needs them."""

from typing import Any

from narrowbit.integrations.comfyui.attention import route_attention
from narrowbit.layers.settings import AUTO
from narrowbit.ops.recipes import RECIPES

_RECIPES = [AUTO, *(each for each in RECIPES if each != AUTO)]
_UNCHANGED = "unchanged"


class NarrowbitLoader:
    """Stands for Load Diffusion Model."""

    CATEGORY = "model/loaders"
    DESCRIPTION = "Loads a diffusion model whose linear layers and attention run on narrowbit."
    FUNCTION = "load"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        import folder_paths

        files = folder_paths.get_filename_list("diffusion_models")
        return {"required": {"unet_name": (files,), "attention": ([*_RECIPES, _UNCHANGED],)}}

    def load(self, unet_name: str, attention: str) -> tuple[Any]:
        import folder_paths

        from narrowbit.integrations.comfyui import loading

        model = loading.load(folder_paths.get_full_path_or_raise("diffusion_models", unet_name))
        if attention != _UNCHANGED:
            route_attention(model, attention)
        return (model,)


class NarrowbitAttention:
    """Follows any loader."""

    CATEGORY = "model_patches"
    DESCRIPTION = "Runs a model's attention on narrowbit."
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",), "recipe": (_RECIPES,)}}

    def patch(self, model: Any, recipe: str) -> tuple[Any]:
        route_attention(model := model.clone(), recipe)
        return (model,)


NODE_CLASS_MAPPINGS = {"NarrowbitLoader": NarrowbitLoader, "NarrowbitAttention": NarrowbitAttention}
NODE_DISPLAY_NAME_MAPPINGS = {
    "NarrowbitLoader": "Load Diffusion Model (narrowbit)",
    "NarrowbitAttention": "Attention (narrowbit)",
}
