"""Finding a checkpoint by its name, and downloading no more than its model needs."""

import glob
from pathlib import Path

from narrowbit.checkpoint import files
from narrowbit.checkpoint.layouts import gguf, schemes

_DESCRIPTIONS = ("config.json", "generation_config.json", *schemes.SEPARATE_FILES)


def _download(name: str, subfolder: str, revision: str | None, file: str | None) -> Path:
    from huggingface_hub import snapshot_download

    prefix = glob.escape(subfolder.strip("/") + "/" if subfolder else "")

    def fetch(*patterns: str) -> Path:
        allowed, deeper = [prefix + each for each in patterns], prefix + "*/*"
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=allowed, ignore_patterns=deeper),
            subfolder,
        )

    if file is not None:
        return fetch(*map(glob.escape, gguf.parts_named(file)), *_DESCRIPTIONS) / file
    folder = fetch(files.OWN_NAME, *_DESCRIPTIONS, "*.safetensors.index.json")
    if (folder / files.OWN_NAME).is_file():
        return folder / files.OWN_NAME
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(
            f"{name} has no config.json in {subfolder or '.'}; name a pipeline's part as subfolder=,"
            " or a GGUF file as file="
        )
    for single in files.LIBRARY_NAMES:
        if (fetch(single) / single).is_file():
            return folder
        if (index := folder / f"{single}.index.json").is_file():
            return fetch(*(glob.escape(shard.name) for shard in files.shards_in(index)))
    if not any(fetch("*.safetensors").glob("*.safetensors")):
        raise FileNotFoundError(
            f"{name} has no safetensors file in {subfolder or '.'}; name a GGUF file as file="
        )
    return folder


def locate(name: files.Location, subfolder: str, revision: str | None, file: str | None) -> Path:
    """The folder or file on this machine that `name` stands for."""
    path = Path(name).expanduser()
    if path.exists():
        return path / subfolder / (file or "")
    if not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise FileNotFoundError(f"{path} does not exist")
    if file is not None and "/" in file:
        inner, _, file = file.rpartition("/")
        subfolder = str(Path(subfolder, inner))
    return _download(name, subfolder, revision, file)
