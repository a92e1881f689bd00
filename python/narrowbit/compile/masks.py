"""What can be proved about a mask from the way that the graph builds it."""

from torch import bool as boolean
from torch.fx import Node

from narrowbit.compile.nodes import (
    CASTS,
    EXPANDS,
    RESHAPES,
    argument,
    kind,
    may_write,
    same_sizes,
    source,
    value,
)

_VIEWS = CASTS | RESHAPES | EXPANDS | {"slice", "getitem", "transpose", "contiguous", "clone", "alias"}
_NEGATIONS = ("invert", "logical_not", "bitwise_not")
# Their results share no memory with their operands.
_COPIES = (
    *_NEGATIONS, "add", "masked_fill", "baddbmm", "tril", "triu", "size", "sym_size",
    "_assert_tensor_metadata", "scaled_dot_product_attention", "narrowbit::attention",
)  # fmt: skip
_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FILL_POSITIONS = {"full": 1, "full_like": 1, "new_full": 2}


def _never_written(node: Node) -> bool:
    for user in node.users:
        if may_write(user) and (source(user) is node or kind(user) not in _COPIES):
            return False
        if kind(user) not in _COPIES and not (kind(user) in _VIEWS and _never_written(user)):
            return False
    return True


def filled_with(node: Node) -> int | None:
    """0 or 1 if every element is that, else None. A graph's inputs may hold anything."""
    name = kind(node)
    if not _never_written(node):
        return None
    if name in _FILL_POSITIONS:
        fill = argument(node, _FILL_POSITIONS[name], "fill_value")
        return int(fill) if not isinstance(fill, Node) and fill in (0, 1) else None
    if name in _VIEWS or (name == "masked_fill" and filled_with(argument(node, 1, "mask")) == 0):
        return filled_with(source(node))
    if name in _NEGATIONS and value(node).dtype == boolean:
        fill = filled_with(source(node))
        return None if fill is None else 1 - fill
    return _FILLS.get(name)


def changes_nothing(mask: Node) -> bool:
    """Whether a boolean mask is all true, or an additive one all zero."""
    return filled_with(mask) == (1 if value(mask).dtype == boolean else 0)


def is_causal(mask: Node, scores: tuple[int, int], negated: bool = False) -> bool:
    """Whether a mask is true exactly on and below the diagonal of `scores`' shape."""
    name, fake = kind(mask), value(mask)
    if not same_sizes(fake.shape[-2:], scores) or not _never_written(mask):
        return False
    if name in _NEGATIONS and fake.dtype == boolean:
        return is_causal(source(mask), scores, not negated)
    if name in CASTS or name == "unsqueeze":
        return is_causal(source(mask), scores, negated)
    triangle = (name, argument(mask, 1, "diagonal", 0))
    return triangle == (("triu", 1) if negated else ("tril", 0)) and filled_with(source(mask)) == 1
