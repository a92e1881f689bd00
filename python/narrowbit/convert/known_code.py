"""Telling whether a library's class still has the code that we read."""

from types import FunctionType


class KnownCode:
    """A library's class whose code we rely on, with every name that its method then used."""

    def __init__(self, name: str, used: str, method: str = "forward") -> None:
        self._name, self._used, self._method = name, frozenset(used.split()), method

    def runs(self, target: object) -> bool:
        """Whether `target` is of that class, unpatched, in a version that has gained nothing."""
        kind = type(target)
        if f"{kind.__module__}.{kind.__name__}" != self._name:
            return False
        method = getattr(kind, self._method)
        own = type(method) is FunctionType and method.__globals__["__name__"] == kind.__module__
        return own and self._used.issuperset(method.__code__.co_names)
