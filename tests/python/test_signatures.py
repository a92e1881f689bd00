"""The public names, which may only be added to. Run this file to rewrite their list."""

import dataclasses
import inspect
from pathlib import Path

import narrowbit as nb
from narrowbit import parallel

LIST = Path(__file__).with_name("signatures.txt")
# A layer's other methods serve `optimize`, and are free to change. So are these of a tensor.
LAYER = {"dense_weight", "forward", "quantized", "weight"}
INTERNAL = {"buffers", "operands", "unchecked"}


def call_form(function):
    """Names, order and defaults: what a caller depends on."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def public_names():
    for module in (nb, parallel):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            if not inspect.isclass(value):
                yield path + call_form(value)
                continue
            members = {member for member in vars(value) if not member.startswith("_")} - INTERNAL
            if dataclasses.is_dataclass(value):
                members |= {field.name for field in dataclasses.fields(value)}
            yield path + (call_form(value) if value is nb.QuantizedTensor else "")
            for member in sorted(members & LAYER if value is nb.QuantizedLinear else members):
                attribute = getattr(value, member, None)
                yield f"{path}.{member}" + (call_form(attribute) if inspect.isfunction(attribute) else "")


def test_the_public_names_are_those_listed():
    assert list(public_names()) == LIST.read_text().splitlines()


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in public_names()))
