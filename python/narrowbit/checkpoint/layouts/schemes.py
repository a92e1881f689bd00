"""What another tool's quantization configuration says of each layer."""

import fnmatch
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from narrowbit.checkpoint import files
from narrowbit.checkpoint.configuration import QUANTIZATION_KEYS
from narrowbit.layers.settings import AUTO

_QUARK_KINDS = {"fp8_e4m3": "fp8", "fp4": "fp4", "int8": "int8"}
_QUARK_AXES = {"per_tensor": (None, 0, 1, -1), "per_channel": (0, -2), "per_group": (1, -1)}
SEPARATE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_STATIC_FORMATS = {"fp8": "fp8_tensor", "int8": "int8_row"}
STORED = "stored"
"""Inputs use a stored scale if the layer has one, and are of the kind that its weight is."""


@dataclass(frozen=True)
class Scheme:
    """How one layer was quantized."""

    inputs: str | None
    """None for floats, "auto" for scales measured on each call, `STORED`, or the format of static inputs."""
    kind: str | None = None
    """The weight's codes, if the configuration tells: such as fp8 or int4, or else gptq or awq."""
    group_size: int | None = None
    amax_limit: float | None = None
    rotation: int | None = None
    """The length of the runs that ConvRot has rotated."""


Rules = Iterator[tuple[Callable[[str], object], Scheme]]


@dataclass
class Schemes:
    """A checkpoint's method, and the scheme of each of its layers."""

    method: str | None = None
    rules: list[tuple[Callable[[str], object], Scheme]] = field(default_factory=list)
    """The first that matches a layer's name holds."""

    def of(self, layer: str) -> Scheme | None:
        """None: the checkpoint has no configuration."""
        for matches, scheme in self.rules:
            if matches(layer):
                return scheme
        # Names may have been converted since the configuration was written.
        if len(distinct := {scheme for _, scheme in self.rules}) > 1:
            raise ValueError(f"{layer}.weight is quantized, but is in none of quantization_config's groups")
        return next(iter(distinct), None)


def _require(config: Mapping[str, Any], key: str, *allowed: object) -> Any:
    if (value := config.get(key)) not in allowed:
        raise ValueError(f"quantization_config has {key} {value!r}; expected one of {allowed}")
    return value


def _any_layer(_name: str) -> bool:
    return True


def _static_format(kind: str) -> str:
    if kind not in _STATIC_FORMATS:
        raise ValueError(f"quantization_config has static {kind} inputs; expected fp8 or int8")
    return _STATIC_FORMATS[kind]


def _compressed_kind(arguments: Mapping[str, Any]) -> str:
    if _require(arguments, "type", None, "int", "float") == "float":
        return f"fp{_require(arguments, 'num_bits', 4, 8)}"
    return f"int{_require(arguments, 'num_bits', None, *range(2, 9)) or 8}"


def _group_size(config: Mapping[str, Any]) -> int | None:
    size = config.get("group_size", config.get("q_group_size"))
    if size not in (None, -1) and not (isinstance(size, int) and size > 0):
        raise ValueError(f"quantization_config has group_size {size!r}; expected a positive integer")
    return None if size == -1 else size


def _compressed_group(group: Mapping[str, Any]) -> Scheme:
    weights, inputs = group["weights"], group.get("input_activations")
    _require(weights, "block_structure", None, [128, 128], "128x128")
    if not inputs or inputs.get("num_bits") == 16:
        format = None
    else:
        format = AUTO if inputs.get("dynamic") else _static_format(_compressed_kind(inputs))
    return Scheme(format, _compressed_kind(weights), _group_size(weights))


def _compressed_tensors(config: Mapping[str, Any]) -> Rules:
    """As in that library, a layer's name counts before a pattern, and a pattern before a class."""
    _require(config, "transform_config", None, {})
    groups = [group for group in config.get("config_groups", {}).values() if group.get("weights")]
    targets = {target: _compressed_group(group) for group in groups for target in group["targets"]}
    for target in sorted(targets, key=lambda each: (each == "Linear", each.startswith("re:"), each)):
        pattern = target.removeprefix("re:") if target.startswith("re:") else re.escape(target) + "$"
        yield _any_layer if target == "Linear" else re.compile(pattern).match, targets[target]


def _quark_group(group: Mapping[str, Any]) -> Scheme:
    """Quark keeps several types in bytes, and may scale along either axis."""
    weight, inputs = group["weight"], group.get("input_tensors")
    kind = weight.get("dtype") if isinstance(weight, dict) else "two-stage"
    if kind not in _QUARK_KINDS:
        raise ValueError(f"quantization_config has {kind} weights; expected one of {tuple(_QUARK_KINDS)}")
    grain, axis = weight.get("qscheme"), weight.get("ch_axis")
    if axis not in _QUARK_AXES.get(grain, (axis,)) or (kind, grain) == ("int8", "per_group"):
        raise ValueError(f"quantization_config has {kind} {grain} on ch_axis {axis}, which narrowbit lacks")
    if not inputs:
        format = None
    elif not isinstance(inputs, dict) or inputs.get("is_dynamic"):
        format = AUTO
    else:
        format = _static_format(str(_QUARK_KINDS.get(inputs["dtype"], inputs["dtype"])))
    return Scheme(format, _QUARK_KINDS[kind], _group_size(weight))


def _quark(config: Mapping[str, Any]) -> Rules:
    groups = [*(config.get("layer_quant_config") or {}).items()]
    groups += [("*", (config.get("layer_type_quant_config") or {}).get("Linear"))]
    for glob, group in (*groups, ("*", config.get("global_quant_config"))):
        if group and group.get("weight"):
            yield re.compile(fnmatch.translate(glob)).match, _quark_group(group)


def _fp8(config: Mapping[str, Any]) -> Rules:
    _require(config, "weight_block_size", None, [128, 128])
    inputs = {None: STORED, "dynamic": AUTO, "static": "fp8_tensor"}
    scheme = _require(config, "activation_scheme", *inputs)
    yield _any_layer, Scheme(inputs[scheme], amax_limit=config.get("activation_scale_ub"))


_MODELOPT = {
    "FP8": Scheme("fp8_tensor", "fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(AUTO, "fp8"),
    "FP8_PB_WO": Scheme(None, "fp8"),
    "W8A16": Scheme(None, "int8"),
    "NVFP4": Scheme(AUTO, "fp4"),
    "W4A16_NVFP4": Scheme(None, "fp4"),
}


def _modelopt(config: Mapping[str, Any]) -> Rules:
    if config.get("quant_algo") != "MIXED_PRECISION":
        yield _any_layer, _MODELOPT[_require(config, "quant_algo", *_MODELOPT)]
        return
    for name, layer in config["quantized_layers"].items():
        yield name.__eq__, _MODELOPT[_require(layer, "quant_algo", *_MODELOPT)]


def _gptq(config: Mapping[str, Any]) -> Rules:
    key = "checkpoint_format" if "checkpoint_format" in config else "format"
    _require(config, "is_marlin_format", None, False)
    yield (
        _any_layer,
        Scheme(None, _require(config, key, None, "gptq", "gptq_v2") or "gptq", _group_size(config)),
    )


def _awq(config: Mapping[str, Any]) -> Rules:
    _require(config, "version" if "version" in config else "format", None, "gemm", "GEMM")
    yield _any_layer, Scheme(None, "awq", _group_size(config))


def _weight_only(_config: Mapping[str, Any]) -> Rules:
    yield _any_layer, Scheme(None)


_READERS = {
    "awq": _awq,
    "bitsandbytes": _weight_only,
    "gptq": _gptq,
    "mxfp4": _weight_only,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "quark": _quark,
}


def _within(config: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """A model's quantization configuration, or else that of one of its parts."""
    for key in QUANTIZATION_KEYS:
        if found := config.get(key):
            return _within(found) or found  # early compressed-tensors put one within the other
    return next(filter(None, (_within(part) for part in config.values() if isinstance(part, dict))), None)


def read(checkpoint: files.Checkpoint) -> Schemes:
    """Finds the configuration wherever its writer puts it."""
    config = _within(checkpoint.config)
    for name, method in SEPARATE_FILES.items():
        if config is None and (alone := files.read_json(checkpoint.folder / name)):
            config = {"quant_method": method, **alone.get("quantization", alone)}
    if config is None or config.get("quant_method") == files.MANIFEST_KEY:
        return Schemes()
    if "quant_method" not in config:
        config = {"quant_method": "modelopt" if "quant_algo" in config else "compressed-tensors", **config}
    method = _require(config, "quant_method", *_READERS)
    try:
        return Schemes(method, list(_READERS[method](config)))
    except re.error as error:
        raise ValueError(f"quantization_config has a target {error.pattern!r}: {error}") from None
