"""Finding a checkpoint's files and reading its tensors."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

FILE_NAME = "narrowbit.safetensors"
MANIFEST_KEY = "narrowbit"
VERSION = 1
_LARGEST_JSON = 100 << 20  # safetensors' own limit for a header

Location = str | os.PathLike[str]


@dataclass
class Checkpoint:
    """Tensors that are mapped from their files, and what describes them."""

    path: Path
    tensors: dict[str, Tensor] = field(default_factory=dict)
    manifest: dict[str, Any] | None = None
    """Present if `save` wrote the checkpoint."""
    config: dict[str, Any] = field(default_factory=dict)
    """The model's configuration, as transformers or diffusers has it."""


def _parse(text: bytes | str, origin: Path) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{origin} does not hold valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"{origin} holds a JSON {type(parsed).__name__}; expected an object")
    return parsed


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object in any Unicode encoding, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    if path.stat().st_size > _LARGEST_JSON:
        raise ValueError(f"{path} is larger than {_LARGEST_JSON >> 20} MiB")
    return _parse(path.read_bytes(), path)


def _first_cut_tensor(path: Path) -> str | None:
    """Names what a truncated file has lost, which safetensors does not."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, _LARGEST_JSON)))
        header.pop("__metadata__", None)
        ends = {name: entry["data_offsets"][1] for name, entry in header.items()}
        room = path.stat().st_size - 8 - length
        cut: str = min((name for name, end in ends.items() if end > room), key=ends.__getitem__)
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    return cut


def _add_file(checkpoint: Checkpoint, path: Path) -> None:
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
            metadata = file.metadata() or {}
    except safetensors.SafetensorError as error:
        cut = _first_cut_tensor(path)
        fault = f"is truncated: it ends before {cut} does" if cut else f"is not a safetensors file: {error}"
        raise ValueError(f"{path} {fault}") from None
    if repeated := tensors.keys() & checkpoint.tensors.keys():
        raise ValueError(f"{path} holds {min(repeated)}, and so does another file beside it")
    checkpoint.tensors.update(tensors)
    if MANIFEST_KEY in metadata:
        checkpoint.manifest = _parse(metadata[MANIFEST_KEY], path)
        if (version := checkpoint.manifest.get("version")) != VERSION:
            raise ValueError(f"{path} has version {version!r}; this narrowbit reads version {VERSION}")


def _tensor_files(folder: Path) -> list[Path]:
    if (folder / FILE_NAME).is_file():
        return [folder / FILE_NAME]
    for index in sorted(folder.glob("*.safetensors.index.json"))[:1]:
        names = read_json(index).get("weight_map")
        if not isinstance(names, dict):
            raise ValueError(f"{index} has no weight_map")
        files = {folder / Path(str(file)).name: tensor for tensor, file in names.items()}
        for file, tensor in files.items():
            if not file.is_file():
                raise FileNotFoundError(f"{file} is missing; {index.name} says that it holds {tensor}")
        return sorted(files)
    return sorted(folder.glob("*.safetensors"))


def read(location: Location) -> Checkpoint:
    """Reads a folder, or one safetensors file."""
    path = Path(location).expanduser()
    files = [path] if path.is_file() else _tensor_files(path)
    if not files:
        raise FileNotFoundError(f"{path} is neither a safetensors file nor a folder that holds one")
    checkpoint = Checkpoint(path)
    for file in files:
        _add_file(checkpoint, file)
    manifest = checkpoint.manifest
    checkpoint.config = (
        read_json(files[0].with_name("config.json")) if manifest is None else manifest.get("config", {})
    )
    return checkpoint
