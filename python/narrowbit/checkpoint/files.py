"""Finding a checkpoint's files and reading its tensors."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from narrowbit.checkpoint.contents import Contents

OWN_NAME = "narrowbit.safetensors"
LIBRARY_NAMES = TRANSFORMERS_NAME, DIFFUSERS_NAME = "model.safetensors", "diffusion_pytorch_model.safetensors"
MANIFEST_KEY = "narrowbit"
VERSION = 2
_LARGEST_JSON = 100 << 20  # safetensors' own limit for a header
LFS_POINTER = b"version https://git-lfs"

Location = str | os.PathLike[str]


@dataclass
class Checkpoint:
    """Tensors that are mapped from their files, and what describes them."""

    path: Path
    layout: str = "narrowbit's"
    """What the checkpoint was taken for."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    manifest: dict[str, Any] | None = None
    """Present if narrowbit wrote the checkpoint."""
    stands_alone: bool = False
    """Whether the JSON files beside it belong to other weights."""
    decode: Callable[[torch.dtype | None], Contents] | None = None
    """Stands for `tensors` in a file of another kind than safetensors."""
    config: dict[str, Any] = field(default_factory=dict)
    """The model's configuration, as transformers or diffusers has it."""
    stated: dict[str, Any] = field(default_factory=dict)
    """If `config` was made up around a few entries that the file has, those."""

    @property
    def folder(self) -> Path:
        """Where the files that describe it lie."""
        return self.path if self.path.is_dir() else self.path.parent

    def described(self, name: str) -> dict[str, Any]:
        """What the JSON file of this name holds, or else the manifest's copy of it."""
        beside = {} if self.stands_alone else read_json(self.folder / f"{name}.json")
        found = beside or (self.manifest or {}).get(name) or {}
        if not isinstance(found, dict):
            raise ValueError(f"{self.path} has a damaged description: its {name} is not an object")
        return found

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Adds the path and the layout to a ValueError."""
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{self.path}, read in {self.layout} layout: {error}") from error.__cause__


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
        start = file.read(len(LFS_POINTER))
        if start == LFS_POINTER:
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
    if checkpoint.tensors and metadata.get(MANIFEST_KEY) != checkpoint.metadata.get(MANIFEST_KEY):
        raise ValueError(f"{path} is from another save than the files beside it")
    checkpoint.tensors.update(tensors)
    checkpoint.metadata.update(metadata)
    if MANIFEST_KEY in metadata and checkpoint.manifest is None:
        checkpoint.manifest = parse_json(metadata[MANIFEST_KEY], path)
        if (version := checkpoint.manifest.get("version")) not in range(1, VERSION + 1):
            raise ValueError(f"{path} has version {version!r}; this narrowbit reads versions 1 to {VERSION}")


def is_ours(file: Path) -> bool:
    """Whether narrowbit wrote this file."""
    try:
        with safetensors.safe_open(file, "pt") as opened:
            return MANIFEST_KEY in (opened.metadata() or {})
    except (safetensors.SafetensorError, OSError):
        return False


def weights_named(folder: Path, name: str, variant: str | None = None) -> list[Path]:
    """The file, or the shards and their index, that a library writes for this name."""
    stem, tag = name.removesuffix(".safetensors"), re.escape(f".{variant}" if variant else "")
    pattern = rf"{stem}{tag}(-\d+-of-\d+)?\.safetensors|{stem}\.safetensors\.index{tag}\.json"
    return [file for file in folder.glob(f"{stem}*") if re.fullmatch(pattern, file.name)]


def superseded_by(folder: Path, name: str, variant: str | None = None) -> list[Path]:
    """The weights that a loader might take in place of newer ones of this name."""
    return weights_named(folder, name, variant) + ([] if variant else weights_named(folder, OWN_NAME))


def shards_in(index: Path) -> dict[Path, str]:
    """Each file that an index lists, with one of its tensors."""
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict):
        raise ValueError(f"{index} has no weight_map")
    return {index.parent / Path(str(file)).name: tensor for tensor, file in names.items()}


def _shards(index: Path) -> list[Path]:
    files = shards_in(index)
    for file, tensor in files.items():
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing; {index.name} says that it holds {tensor}")
    return sorted(files)


def _require_newest(own: Path) -> None:
    """`save` may put its file beside a float model's, and a later save may replace only those."""
    rivals = [file for name in LIBRARY_NAMES for file in weights_named(own.parent, name)]
    for rival in (*rivals, *own.parent.glob("*pytorch_model*.bin"), *own.parent.glob("model_index.json")):
        if rival.stat().st_mtime_ns > own.stat().st_mtime_ns:
            raise ValueError(
                f"{own.parent} holds two checkpoints, {own.name} and the newer {rival.name}."
                " Remove one, or name the file to load"
            )


def _tensor_files(folder: Path) -> list[Path]:
    """The usual names come first, since a folder may also hold variants, adapters and macOS's "._" files."""
    if (own := folder / OWN_NAME).is_file():
        _require_newest(own)
        return [own]
    for name in LIBRARY_NAMES:
        single, index = folder / name, folder / f"{name}.index.json"
        # transformers leaves the file when it saves shards, and the index when it saves one file.
        if single.is_file() and index.is_file() and all(shard.is_file() for shard in shards_in(index)):
            raise ValueError(f"{folder} holds two checkpoints, {single.name} and {index.name}. Remove one")
        if single.is_file():
            return [single]
        if index.is_file():
            return _shards(index)
    indexes = sorted(folder.glob("[!.]*.safetensors.index*.json"))
    if len(indexes) > 1:
        raise ValueError(f"{folder} holds two checkpoints, {indexes[0].name} and {indexes[1].name}")
    return _shards(indexes[0]) if indexes else sorted(folder.glob("[!.]*.safetensors"))


def read_files(path: Path, files: Sequence[Path]) -> Checkpoint:
    """Reads the safetensors files of the checkpoint at `path`."""
    checkpoint = Checkpoint(path)
    for file in files:
        _add_file(checkpoint, file)
    stems = tuple(name.removesuffix(".safetensors") for name in LIBRARY_NAMES)
    checkpoint.stands_alone = checkpoint.manifest is not None and not files[0].name.startswith(stems)
    checkpoint.config = checkpoint.described("config")
    return checkpoint


def read(location: Location) -> Checkpoint:
    """Reads a folder, or one safetensors file."""
    path = Path(location).expanduser()
    files = [path] if path.is_file() else _tensor_files(path)
    if not files and (path / "model_index.json").is_file():
        raise FileNotFoundError(f"{path} holds a pipeline; name one of its subfolders")
    if not files:
        raise FileNotFoundError(f"{path} is neither a safetensors file nor a folder that holds one")
    return read_files(path, files)
