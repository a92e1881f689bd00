"""A format's spelling in one word: NAME[:GROUP_SIZE][+SCALE_TYPE][+hHADAMARD], as "int4_group:64+bf16+h128".

The library knows which names and sizes exist. This module only takes the word apart and puts it together,
in plain Python, so that `torch.compile` can trace it.
"""

from typing import NamedTuple

DEFAULT_GROUP_SIZE = 128
"""Beside a spelling, this group size also stands for "not given"."""


class Format(NamedTuple):
    """The parts of a spelling."""

    name: str
    group_size: int = DEFAULT_GROUP_SIZE
    hadamard: int | None = None
    scale_type: str | None = None
    """Either "bf16" or "f16", for group scales and offsets that are not f32."""

    @property
    def spelling(self) -> str:
        """The one word, without the parts that are at their defaults."""
        group = "" if self.group_size == DEFAULT_GROUP_SIZE else f":{self.group_size}"
        turn = "" if self.hadamard is None else f"+h{self.hadamard}"
        scale = "" if self.scale_type is None else f"+{self.scale_type}"
        return self.name + group + scale + turn


def parse(spelling: str, group_size: int = DEFAULT_GROUP_SIZE, hadamard: int | None = None) -> Format:
    """Takes a spelling apart. The other arguments add what it leaves out, and must not contradict it."""
    if not isinstance(spelling, str):
        raise TypeError(f"format must be a format's name, not {type(spelling).__name__}")
    if not isinstance(group_size, int):
        raise TypeError(f"group_size must be an integer, not {type(group_size).__name__}")
    if isinstance(hadamard, bool) or not isinstance(hadamard, int | None):
        raise TypeError(f"hadamard must be an integer or None, not {type(hadamard).__name__}")
    unturned, turned, turn = spelling.partition("+h")
    sized, typed, scale_type = unturned.partition("+")
    name, grouped, group = sized.partition(":")
    if grouped:
        given = None if group_size == DEFAULT_GROUP_SIZE else group_size
        group_size = _spelled_size("group_size", group, given, spelling)
    if turned:
        hadamard = _spelled_size("hadamard", turn, hadamard, spelling)
    return Format(name, group_size, hadamard, scale_type if typed and scale_type != "f32" else None)


def _spelled_size(argument: str, digits: str, given: int | None, spelling: str) -> int:
    if not digits.isdecimal():
        raise ValueError(f"format is {spelling!r}; expected a number for its {argument}")
    if given not in (None, int(digits)):
        raise ValueError(f"{argument} is {given}, but format is {spelling!r}")
    return int(digits)


def input_spelling(input_format: str, weight_format: str) -> str:
    """What `linear` quantizes a float input to: `input_format`, turned as the weight is."""
    return parse(input_format, hadamard=parse(weight_format).hadamard).spelling
