"""How an attention recipe and its `sparse_error` travel as one text, such as "auto+sparse:0.1"."""

from narrowbit.errors import require_choice

RECIPES = ("exact", "int8", "fp8", "mxfp8", "auto")
_MARK = "+sparse:"


def spell_recipe(name: str, sparse_error: float | None, argument: str = "recipe") -> str:
    """What operators, settings and checkpoints hold. A mistake in the name is blamed on `argument`."""
    require_choice(argument, name, RECIPES)
    if sparse_error is None:
        return name
    if isinstance(sparse_error, bool) or not isinstance(sparse_error, (int, float)):
        raise TypeError(f"sparse_error is {sparse_error!r}; expected a number or None")
    if not 0 <= sparse_error < 1:
        raise ValueError(f"sparse_error is {sparse_error!r}; expected at least 0, and less than 1")
    return f"{name}{_MARK}{float(sparse_error)}" if sparse_error else name


def recipe_name(spelling: str) -> str:
    """Without its `sparse_error`."""
    return spelling.partition(_MARK)[0]


def check_spelling(argument: str, spelling: str) -> None:
    """Raises unless `spell_recipe` could have given this."""
    name, mark, number = str(spelling).partition(_MARK)
    spell_recipe(name, float(number) if mark else None, argument)
