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
_LFS_POINTER = b"version https://git-lfs"

Location = str | os.PathLike[str]


@dataclass
class Checkpoint:
    """Tensors that are mapped from their files, and what describes them."""

    path: Path
    tensors: dict[str, Tensor] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    manifest: dict[str, Any] | None = None
    """Present if `save` wrote the checkpoint."""
    config: dict[str, Any] = field(default_factory=dict)
    """The model's configuration, as transformers or diffusers has it."""


def parse_json(text: bytes | str, origin: object) -> dict[str, Any]:
    """A JSON object, or an error that names its origin."""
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
    return parse_json(path.read_bytes(), path)


def _fault(path: Path) -> str | None:
    """Names the common causes of an unreadable file, which safetensors does not."""
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
        if start == _LFS_POINTER:
            return "is a Git LFS pointer: run git lfs pull"
        length, size = int.from_bytes(start[:8], "little"), path.stat().st_size
        if size == 0 or (start[8:9] == b"{" and size < 8 + length):
            return "is truncated: it ends within its header"
        file.seek(8)
        try:
            header = parse_json(file.read(min(length, _LARGEST_JSON)), path)
            header.pop("__metadata__", None)
            ends = {name: entry["data_offsets"][1] for name, entry in header.items()}
            cut = min((name for name, end in ends.items() if 8 + length + end > size), key=ends.__getitem__)
        except (ValueError, LookupError, TypeError):
            return None
    return f"is truncated: it ends before {cut} does"


def _add_file(checkpoint: Checkpoint, path: Path) -> None:
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
            metadata = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} {_fault(path) or f'is not a safetensors file: {error}'}") from None
    if repeated := tensors.keys() & checkpoint.tensors.keys():
        raise ValueError(f"{path} holds {min(repeated)}, and so does another file beside it")
    checkpoint.tensors.update(tensors)
    checkpoint.metadata.update(metadata)
    if MANIFEST_KEY in metadata:
        checkpoint.manifest = parse_json(metadata[MANIFEST_KEY], path)
        if (version := checkpoint.manifest.get("version")) != VERSION:
            raise ValueError(f"{path} has version {version!r}; this narrowbit reads version {VERSION}")


def _shards(index: Path) -> list[Path]:
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict):
        raise ValueError(f"{index} has no weight_map")
    files = {index.parent / Path(str(file)).name: tensor for tensor, file in names.items()}
    for file, tensor in files.items():
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing; {index.name} says that it holds {tensor}")
    return sorted(files)


def _tensor_files(folder: Path) -> list[Path]:
    """The usual names come first, since a folder may also hold variants, adapters and macOS's "._" files."""
    for name in (FILE_NAME, "model.safetensors", "diffusion_pytorch_model.safetensors"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return _shards(index)
    indexes = sorted(folder.glob("[!.]*.safetensors.index*.json"))
    if len(indexes) > 1:
        raise ValueError(f"{folder} holds two checkpoints, {indexes[0].name} and {indexes[1].name}")
    return _shards(indexes[0]) if indexes else sorted(folder.glob("[!.]*.safetensors"))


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
    if not isinstance(checkpoint.config, dict):
        raise ValueError(f"{path} has a damaged description: its config is not an object")
    return checkpoint
