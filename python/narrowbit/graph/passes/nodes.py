"""Reads and writes FX nodes alike in Dynamo's graphs and in `torch.export`'s.

Neither kind of graph is functional, so a rewrite must look for writes between the nodes that it joins.
"""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from narrowbit import private
from narrowbit.ops.storage import FLOATS

CASTS = frozenset({"to", "_to_copy", "type", "type_as", "float", "half", "bfloat16", "bool"})
RESHAPES = frozenset({"view", "reshape", "_unsafe_view", "flatten", "unsqueeze", "squeeze"})
EXPANDS = frozenset({"expand", "expand_as", "broadcast_to"})
LINEAR = "narrowbit::linear"
KERNEL_FLOATS = {"cuda": FLOATS[:2], "cpu": FLOATS}

_MODULES = (
    "torch",
    "torch._C._nn",
    "torch.nn.functional",
    "torch.functional",
    "torch._tensor",
    "_operator",
    "builtins",
    "math",
)
_SYNONYMS = {"swapaxes": "transpose", "swapdims": "transpose"} | {
    f"i{name}": f"{name}_"
    for name in (
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "and",
        "or",
        "xor",
        "lshift",
        "rshift",
    )
}
_ERASABLE = CASTS | RESHAPES | EXPANDS | {
    "zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "full", "full_like", "new_full",
    "empty", "tril", "triu", "invert", "logical_not", "bitwise_not", "repeat_interleave", "getitem", "slice",
    "contiguous", "clone", "transpose", "getattr", "mT", "arange", "add", "sub", "mul", "eq", "ne", "lt",
    "le", "gt", "ge", "and", "or", "bitwise_and", "logical_and", "where", "masked_fill", "index", "diff",
    "cumsum", "repeat", "permute",
}  # fmt: skip
_HOISTED = CASTS | {"cat", "constant_pad_nd", "contiguous"}
_HARMLESS_PRIVATE = ("_to_copy", "_unsafe_view", "_softmax", "_assert", "_sym_")


class LeftAloneError(Exception):
    """Why a rewrite does not apply."""


def _plain(name: str) -> str:
    if name in ("and_", "or_") or (name.startswith("__") and name.endswith("__")):
        name = name.strip("_")
    return _SYNONYMS.get(name, name)


def _spelling(node: Node) -> str:
    target = node.target
    if node.op == "call_method":
        return _plain(str(target))
    if node.op != "call_function":
        return ""
    qualified = getattr(getattr(target, "overloadpacket", target), "_qualified_op_name", None)
    if qualified is not None:
        namespace, name = str(qualified).split("::")
        return _plain(name) if namespace == "aten" else str(qualified) if namespace == "narrowbit" else ""
    name = getattr(target, "__name__", "") if getattr(target, "__module__", None) in _MODULES else ""
    return _plain(name)


def kind(node: object) -> str:
    """A known operation's name, such as "add" for `+`, `+=`, `Tensor.add_` and `aten.add`; else ""."""
    return _spelling(node).removesuffix("_") if isinstance(node, Node) and "out" not in node.kwargs else ""


def may_write(node: Node) -> bool:
    """Whether a node may change a tensor, or a mode. Autocast does not count: it casts no call of ours."""
    if not node.op.startswith("call") or node.target in private.harmless_calls():
        return False
    name = _spelling(node)
    if inspect.isfunction(node.target) and node.target.__module__ == "torch.nn.functional":
        names = inspect.signature(node.target).parameters
        if {**dict(zip(names, node.args, strict=False)), **node.kwargs}.get("inplace"):
            return kind(node) != "dropout" or not is_identity(node)
    hidden = name.startswith("_") and not name.startswith(_HARMLESS_PRIVATE)
    return hidden or name.endswith("_") or name == "setitem" or not kind(node)


def _writes_only_its_source(node: Node) -> bool:
    name = _spelling(node)
    return name == "setitem" or (name.endswith("_") and not name.startswith("_") and bool(kind(node)))


def _among_written(writes: Iterable[Node]) -> Callable[[Node], bool]:
    def memory(node: Node) -> set[StorageWeakRef]:
        storages = (each.untyped_storage() for each in private.tree_leaves(value(node)) if is_fake(each))
        return set(map(StorageWeakRef, storages))

    written: set[StorageWeakRef] = set()
    for node in writes:
        written.update(*map(memory, node.all_input_nodes[: 1 if _writes_only_its_source(node) else None]))
    return lambda node: not written.isdisjoint(memory(node))


def written_in(graph: Graph) -> Callable[[Node], bool]:
    """A test of whether any of a graph's nodes may change the memory of a node's tensor."""
    return _among_written(filter(may_write, graph.nodes))


def writes_inputs(graph: Graph) -> bool:
    """Whether a traced graph changes any of its inputs in place."""
    # These count no version of their caches.
    if any(kind(node) in ("narrowbit::append", "narrowbit::attention_step") for node in graph.nodes):
        return True
    # Nor need these: a method in place may be called on `.data`.
    writes = [n for n in graph.nodes if _spelling(n).endswith("_") or private.writes_unseen(n.target)]
    is_written, may_be_written = _among_written(writes), written_in(graph)
    inputs = filter(is_tensor, graph.find_nodes(op="placeholder"))
    return any(
        is_written(each) or (private.was_written(value(each)) and may_be_written(each)) for each in inputs
    )


def argument(node: Node, index: int, name: str, default: Any = None) -> Any:
    """An argument given by position or by name."""
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def source(node: Node) -> Any:
    """The tensor that an operation applies to."""
    return argument(node, 0, "input")


def operands(node: Node) -> dict[str, Any]:
    """The arguments of a narrowbit operator, by name and in order."""
    overload: Any = getattr(node.target, "default", node.target)
    return {each.name: argument(node, i, each.name) for i, each in enumerate(overload._schema.arguments)}


def change(node: Node, **changes: Any) -> None:
    """Gives a narrowbit operator other arguments, by name."""
    node.args, node.kwargs = tuple((operands(node) | changes).values()), {}


def value(item: Any) -> Any:
    """A node's fake value. A constant is its own."""
    return item.meta.get("example_value", item.meta.get("val")) if isinstance(item, Node) else item


def is_tensor(item: object) -> bool:
    """Whether `item` is a node that gives a tensor."""
    return isinstance(value(item), torch.Tensor)


def is_fake(tensor: object) -> bool:
    """Whether a fake value stands for an ordinary tensor, and not for a subclass."""
    return private.is_fake_tensor(tensor)


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two fake values are views of one tensor."""
    return first.untyped_storage() is second.untyped_storage()


def is_constant(size: Any) -> bool:
    """Whether a size has no symbol."""
    return not isinstance(size, torch.SymInt) or bool(size.node.expr.is_number)


def example_size(size: Any) -> int:
    """A size in the call that is being traced, to choose among equal rewrites. Adds no guard."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


def call(node: Node, args: Any, kwargs: Any) -> Any:
    """Runs a node's operation on other arguments."""
    target: Any = node.target
    return (
        getattr(args[0], target)(*args[1:], **kwargs) if node.op == "call_method" else target(*args, **kwargs)
    )


def same_sizes(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether sizes are equal for every value of their symbols. Adds no guard."""
    return len(first) == len(second) and all(
        statically_known_true(a == b) for a, b in zip(first, second, strict=True)
    )


def readers(node: Node) -> list[Node]:
    """A node's users, but for export's checks of its type and for unused looks at its attributes."""
    return [
        user for user in node.users if user.users or kind(user) not in ("_assert_tensor_metadata", "getattr")
    ]


def is_identity(node: Node) -> bool:
    """Whether a node gives its source's values, in the same type and place."""
    name = kind(node)
    if name == "dropout":
        return argument(node, 1, "p") == 0 or argument(node, 2, "training", node.kwargs.get("train")) is False
    if name in CASTS and is_tensor(node):
        before, after = value(source(node)), value(node)
        return bool(before.dtype == after.dtype and before.device == after.device)
    if name in ("mul", "div", "truediv") and node.args[1:] == (1,) and not node.kwargs and is_tensor(node):
        return bool(value(source(node)).is_floating_point())
    if name == "repeat_interleave" and is_tensor(node):
        return bool(argument(node, 1, "repeats") == 1 and value(node).ndim == value(source(node)).ndim)
    return name in ("clone", "contiguous", "alias")


def swaps_last_axes(node: Node) -> bool:
    """Whether a node gives its source with the last two axes exchanged."""
    name, rank = node.args[1] if kind(node) == "getattr" else kind(node), value(node).ndim
    if may_write(node) or len(node.all_input_nodes) > 1:
        return False
    if name == "transpose":
        return {argument(node, 1, "dim0") % rank, argument(node, 2, "dim1") % rank} == {rank - 2, rank - 1}
    return name == "mT" or (name in ("t", "T", "numpy_T") and rank == 2)


def _is_cast(node: Any, dtype: torch.dtype) -> bool:
    if kind(node) not in CASTS or not (is_tensor(node) and is_tensor(source(node))):
        return False
    before, after = value(source(node)), value(node)
    return bool({before.dtype, after.dtype} <= {dtype, torch.float32} and before.device == after.device)


def before_casts(node: Any, dtype: torch.dtype, steps: list[Node]) -> Any:
    """Steps back over identities, and over casts between `dtype` and f32, which only round."""
    while _is_cast(node, dtype) or (is_tensor(node) and is_identity(node)):
        steps.append(node)
        node = source(node)
    return node


def as_stored(node: Any, dtype: torch.dtype, steps: list[Node]) -> Node | None:
    """The tensor of `dtype` that `node` is, or is a wider copy of."""
    while _is_cast(node, dtype) and (value(node).dtype != dtype or is_identity(node)):
        steps.append(node)
        node = source(node)
    return node if is_tensor(node) and value(node).dtype == dtype else None


def factors(node: Any, name: str) -> list[tuple[Any, Any]]:
    """The operands of a plain "add" or "mul", in both orders. Empty for any other node."""
    if kind(node) != name or len(node.args) != 2 or node.kwargs or not is_tensor(node):
        return []
    return [node.args, node.args[::-1]]


def constant_factor(product: Any) -> tuple[Node, float] | None:
    """The tensor and the constant of a product."""
    pairs = factors(product, "mul") if kind(product) == "mul" and not may_write(product) else []
    return next(((tensor, number) for tensor, number in pairs if isinstance(number, int | float)), None)


def may_end_a_sum(node: Node) -> bool:
    """Whether a node adds tensors, or casts one to another type, as after a sum in f32."""
    return kind(node) in ("add", "addcmul", *CASTS) and is_tensor(node) and not is_identity(node)


def activation(node: Any) -> str | None:
    """The epilogue that a node's operation equals."""
    if kind(node) == "gelu" and argument(node, 1, "approximate") == "tanh":
        return "gelu_tanh"
    return kind(node) if kind(node) in ("gelu", "silu", "relu") else None


def _stranger(steps: Collection[Node], last: Node) -> Node | None:
    users = (user for step in steps for user in readers(step) if user is not last and user not in steps)
    return next((user for user in users if kind(user) not in ("size", "sym_size")), None)


def is_private(steps: Collection[Node], last: Node) -> bool:
    """Whether the values of `steps` serve only each other and `last`."""
    return _stranger(steps, last) is None


def require_private(steps: Collection[Node], last: Node) -> None:
    """Raises unless `is_private`: the work would be done twice."""
    if user := _stranger(steps, last):
        raise LeftAloneError(f"{user.name} also needs a step that it would take in")


def _between(first: Node, last: Node) -> Iterator[Node]:
    while first is not last:
        yield first
        first = first.next


def _writes_to_newer(write: Node, since: Node) -> bool:
    """Whether a node writes only to a tensor that was allocated after another node."""
    node = write
    while may_write(node) or kind(node) in RESHAPES | {"getitem", "slice", "select"}:
        if may_write(node) and not _writes_only_its_source(node):
            return False
        node = source(node)
    return kind(node) in ("mul", "add", "sub", "clone", "empty_like") and node > since


def require_no_write(joined: Collection[Node], last: Node) -> None:
    """Raises unless the work of `joined` can move to `last`."""
    latest = min(joined)
    for node in _between(latest, last):
        if node in joined:
            latest = node
        elif may_write(node) and not _writes_to_newer(node, latest):
            raise LeftAloneError(f"{node.name} may write to a tensor on the way")


def emit(before: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Inserts a call, with its fake value."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    fake_args, fake_kwargs = map_arg((args, kwargs), value)
    # Not the tracing context's mode, which Dynamo has replaced.
    fakes = (
        each for node in before.graph.nodes for each in private.tree_leaves(value(node)) if is_fake(each)
    )
    with private.faking(next(fakes).fake_mode), torch.no_grad():
        result = target(*fake_args, **fake_kwargs)
    node.meta = {key: before.meta[key] for key in ("stack_trace", "nn_module_stack") if key in before.meta}
    node.meta["example_value" if "example_value" in before.meta else "val"] = result
    return node


def emit_linear(before: Node, **named: Any) -> Node:
    """Inserts a `narrowbit::linear`. The operands that are not named are None."""
    linear = torch.ops.narrowbit.linear.default
    absent = dict.fromkeys(each.name for each in linear._schema.arguments)
    return emit(before, linear, *(absent | named).values())


def cast(before: Node, node: Node, dtype: torch.dtype) -> Node:
    """`node` in a type."""
    return node if value(node).dtype == dtype else emit(before, torch.ops.aten.to.dtype, node, dtype)


def joined(before: Node, parts: list[Node], axis: int) -> Node:
    """The concatenation of one tensor or more."""
    return parts[0] if len(parts) == 1 else emit(before, torch.ops.aten.cat.default, parts, axis)


def padded(before: Node, node: Node, *amounts: int) -> Node:
    """A tensor with zeros at the ends of its last axes. The first amount is for the last axis."""
    sides = [side for amount in amounts for side in (0, amount)]
    return emit(before, torch.ops.aten.constant_pad_nd.default, node, sides) if any(amounts) else node


class Emitter:
    """Inserts calls before one node, and each only once."""

    def __init__(self, before: Node) -> None:
        self.before = before
        self._made: dict[str, Node] = {}

    def __call__(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        """As `emit`."""
        if (key := repr((target, args, kwargs))) not in self._made:
            self._made[key] = emit(self.before, target, *args, **kwargs)
        return self._made[key]


def replace(old: Node, new: Node) -> None:
    """Gives a node's users a new tensor. It takes the old one's fake value, of which theirs may be views."""
    if same_sizes(value(old).stride(), value(new).stride()):
        new.meta["example_value" if "example_value" in new.meta else "val"] = value(old)
    old.replace_all_uses_with(new)


def hoisted(node: Node, before: Node) -> Node:
    """Moves a node, and the casts, concatenations and padding that it needs, in front of another."""
    late, pending = set(), [node]
    while pending:
        if (step := pending.pop()) >= before and step not in late:
            late.add(step)
            pending += step.all_input_nodes
    calls = [step for step in late if step.op.startswith("call")]
    if before in late or any(kind(step) not in _HOISTED or written_in(node.graph)(step) for step in calls):
        raise LeftAloneError(f"{node.name} is not known in time")
    for step in sorted(late):
        before.prepend(step)
    return node


def name_the_type(node: Node) -> None:
    """Turns `a.type_as(b)` into a cast, so that it does not seem to need `b`."""
    if kind(node) == "type_as" and is_fake(value(node)) and value(source(node)).device == value(node).device:
        node.op, node.target = "call_function", torch.ops.aten.to.dtype
        node.args, node.kwargs = (source(node), value(node).dtype), {}


def discard(steps: Collection[Node]) -> None:
    """Erases those of `steps` that are no longer needed."""
    for step in sorted(set(steps), reverse=True):
        if not step._erased and not readers(step):
            erase([step])


def erase(joined: Collection[Node]) -> None:
    """Erases nodes that only each other use, and then the pure nodes that only they used."""
    pending = set(joined)
    while pending:
        node = max(pending)
        pending.remove(node)
        needless = (
            node.op.startswith("call") and is_tensor(node) and not readers(node) and not may_write(node)
        )
        # Erasing a random operation would change those after it.
        if node in joined or (needless and kind(node) in _ERASABLE):
            pending.update(node.all_input_nodes)
            for check in list(node.users):
                node.graph.erase_node(check)
            node.graph.erase_node(node)
