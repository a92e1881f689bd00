"""Finds attention that a model writes out by hand, working outward from its softmax."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from narrowbit.graph.passes import nodes
from narrowbit.graph.passes.nodes import LeftAloneError, argument, is_tensor, kind, source, value

_PRODUCTS = ("matmul", "bmm", "mm", "baddbmm", "einsum")


@dataclass
class Viewed:
    """A tensor, and the order of axes that makes it [..., tokens, dim]."""

    node: Node
    axes: list[int]

    @classmethod
    def plain(cls, node: Node) -> "Viewed":
        """The tensor as it is."""
        return cls(node, list(range(value(node).ndim)))

    @property
    def shape(self) -> list[Any]:
        """Its sizes, in the new order."""
        return [value(self.node).shape[axis] for axis in self.axes]


@dataclass
class Factor:
    """A number, or a node that gives one, which multiplies or divides the scores."""

    number: Any
    divides: bool = False


@dataclass
class Found:
    """One attention, and the nodes that it replaces."""

    query: Viewed
    key: Viewed
    value: Viewed
    out: Viewed
    joined: list[Node]
    scale: list[Factor] | None = None  # None for SDPA's default
    softcap: float | None = None
    masks: list[Node] = field(default_factory=list)  # additive, or boolean with True for visible
    hidden: list[Node] = field(default_factory=list)  # boolean with True for hidden
    is_causal: bool = False


@dataclass
class _Scores:
    """What happens to the scores, gathered from the softmax back to the product."""

    joined: list[Node] = field(default_factory=list)
    scale: list[Factor] = field(default_factory=list)
    softcap: float | None = None
    masks: list[Node] = field(default_factory=list)
    hidden: list[Node] = field(default_factory=list)

    def step_back(self, node: Node) -> Node:
        """Records one step, and returns the scores before it."""
        name = kind(node)
        if nodes.is_identity(node) or name in nodes.CASTS:
            earlier: Node = source(node)
        elif scaling := _scaling(node):
            earlier, factor = scaling
            self.scale.append(factor)
        elif name == "tanh" and self.softcap is None:
            earlier = source(node)
            self.softcap = _number(self.scale)
            self.scale = [Factor(self.softcap)]
        elif name in ("add", "masked_fill"):
            earlier = self._mask(node)
        else:
            raise LeftAloneError(f"its scores come from {node.name}, not from a product")
        return earlier

    def _mask(self, node: Node) -> Node:
        if self.scale:
            raise LeftAloneError("its mask is scaled with the scores")
        earlier: Node = source(node)
        if kind(node) == "masked_fill":
            if argument(node, 2, "value") != -math.inf:
                raise LeftAloneError("it hides scores with a value other than -inf")
            self.hidden.append(argument(node, 1, "mask"))
            return earlier
        mask = argument(node, 1, "other")
        if not (is_tensor(earlier) and is_tensor(mask)) or "alpha" in node.kwargs:
            raise LeftAloneError(f"{node.name} adds no plain mask")
        if not _follows_product(earlier) and not nodes.may_write(node):
            earlier, mask = mask, earlier
        if not value(mask).is_floating_point():
            raise LeftAloneError(f"{node.name} adds a mask of {value(mask).dtype}")
        self.masks.append(mask)
        return earlier


def _number(factors: list[Factor]) -> float:
    if any(isinstance(factor.number, Node) for factor in factors):
        raise LeftAloneError("its softcap is not a constant")
    product = float(math.prod(1 / each.number if each.divides else each.number for each in factors))
    if product <= 0:
        raise LeftAloneError("its softcap is not positive")
    return product


def _scaling(node: Node) -> tuple[Node, Factor] | None:
    """The tensor and the factor, if `node` multiplies or divides by a finite number that is not zero."""
    name = kind(node)
    if name not in ("mul", "div", "truediv") or len(node.args) != 2 or node.kwargs:
        return None
    tensor, number = node.args
    if name == "mul" and is_tensor(number):
        tensor, number = number, tensor
    if not isinstance(tensor, Node) or not is_tensor(tensor) or is_tensor(number):
        return None
    constant = isinstance(number, int | float) and math.isfinite(number) and number != 0
    return (tensor, Factor(number, name != "mul")) if constant or isinstance(number, Node) else None


def _follows_product(node: Node) -> bool:
    name = kind(node)
    if scaling := _scaling(node):
        return _follows_product(scaling[0])
    if (
        name in ("add", "masked_fill", "tanh")
        or name in nodes.CASTS | nodes.RESHAPES
        or nodes.is_identity(node)
    ):
        return any(is_tensor(each) and _follows_product(each) for each in node.all_input_nodes[:2])
    return name in _PRODUCTS


def _factors_of(product: Node) -> tuple[Node, Node, str, str, str]:
    """A product's two tensors, and the letters of their axes and of its own, as einsum has them."""
    if kind(product) == "einsum":
        equation, *rest = product.args
        tensors: Any = rest[0] if isinstance(rest[0], list | tuple) else rest
        equation = str(equation).replace(" ", "")
    else:
        tensors = product.args[1:3] if kind(product) == "baddbmm" else product.args[:2]
        equation = "...ij,...jk->...ik"
    rank = value(product).ndim
    if len(tensors) != 2 or "->" not in equation or any(value(each).ndim != rank for each in tensors):
        raise LeftAloneError(f"{product.name} is not a product of two tensors of its own rank")
    terms = [
        term.replace("...", "0123456789"[: rank + 3 - len(term)])
        for term in equation.replace("->", ",").split(",")
    ]
    if any(len(set(term)) != rank for term in terms):
        raise LeftAloneError(f"{product.name} repeats an axis")
    return tensors[0], tensors[1], terms[0], terms[1], terms[2]


def _viewed(node: Node, letters: str, wanted: str) -> Viewed:
    if set(letters) != set(wanted):
        raise LeftAloneError("its products do not pair axes as attention's do")
    return Viewed(node, [letters.index(letter) for letter in wanted])


def _query_and_key(product: Node) -> tuple[Viewed, Viewed]:
    query, key, query_axes, key_axes, score_axes = _factors_of(product)
    if score_axes[-1] in query_axes:
        query, key, query_axes, key_axes = key, query, key_axes, query_axes
    dim = "".join(set(query_axes) - set(score_axes))
    return (
        _viewed(query, query_axes, score_axes[:-1] + dim),
        _viewed(key, key_axes, score_axes[:-2] + score_axes[-1] + dim),
    )


def _value_and_out(product: Node, weights: Node) -> tuple[Viewed, Viewed]:
    first, values, weight_axes, value_axes, out_axes = _factors_of(product)
    if first is not weights or values is weights or kind(product) == "baddbmm":
        raise LeftAloneError("its probabilities do not weigh another tensor's rows")
    dim = "".join(set(value_axes) - set(weight_axes))
    return (
        _viewed(values, value_axes, weight_axes[:-2] + weight_axes[-1] + dim),
        _viewed(product, out_axes, weight_axes[:-1] + dim),
    )


def _only_reader(node: Node, what: str) -> Node:
    users = nodes.readers(node)
    if len(users) != 1:
        raise LeftAloneError(f"its {what} have another user")
    return users[0]


def _back_to_product(softmax: Node) -> tuple[_Scores, Node]:
    scores = _Scores()
    node = source(softmax)
    while True:
        _only_reader(node, "scores")
        if not nodes.same_sizes(value(node).shape, value(softmax).shape):
            raise LeftAloneError("a mask broadcasts its scores")
        scores.joined.append(node)
        if kind(node) in _PRODUCTS:
            break
        node = scores.step_back(node)
    if kind(node) == "baddbmm":
        beta = node.kwargs.get("beta", 1)
        if beta != 0 and (beta != 1 or scores.scale):
            raise LeftAloneError("its mask is scaled with the scores")
        scores.masks += [source(node)] if beta else []
        scores.scale.append(Factor(node.kwargs.get("alpha", 1)))
    return scores, node


def find(softmax: Node) -> Found | None:
    """The attention around a softmax, or None if no product leads to it.

    Raises:
        LeftAloneError: It looks like attention, but one call cannot be proved to equal it.
    """
    if not _follows_product(source(softmax)):
        return None
    if argument(softmax, 1, "dim") not in (-1, value(softmax).ndim - 1) or value(softmax).ndim < 2:
        raise LeftAloneError("its softmax is not over the last axis")
    scores, product = _back_to_product(softmax)
    query, key = _query_and_key(product)

    joined = [*scores.joined, softmax]
    while kind(user := _only_reader(joined[-1], "probabilities")) not in _PRODUCTS:
        if not (nodes.is_identity(user) or kind(user) in nodes.CASTS) or source(user) is not joined[-1]:
            live = kind(user) == "dropout"
            raise LeftAloneError("its dropout is live" if live else f"its probabilities go to {user.name}")
        joined.append(user)
    values, out = _value_and_out(user, joined[-1])
    fake = value(query.node)
    if any(
        value(each).dtype not in (fake.dtype, torch.float32) or value(each).device != fake.device
        for each in joined
    ):
        raise LeftAloneError("its scores change their type or device")

    for side in (query, key):
        scaling = _scaling(side.node)
        if (
            scaling
            and len(nodes.readers(side.node)) == 1
            and query.node is not key.node
            and _foldable(side.node, values)
        ):
            joined.append(side.node)
            side.node, factor = scaling
            scores.scale.append(factor)
    return Found(
        query, key, values, out, [*joined, user], scores.scale, scores.softcap, scores.masks, scores.hidden
    )


def _foldable(scaled: Node, values: Viewed) -> bool:
    same_type = all(
        value(each).dtype == value(scaled).dtype for each in scaled.all_input_nodes if is_tensor(each)
    )
    return same_type and not nodes.may_write(scaled) and scaled is not values.node
