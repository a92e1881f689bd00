"""What a save does to its folder, also when it fails."""

import contextlib
import errno
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys

import pytest
import tiny
import torch

import narrowbit as nb

WRITERS = {"save": nb.save, "save_pretrained": lambda model, folder: model.save_pretrained(folder)}


@pytest.fixture(params=WRITERS)
def save(request):
    return WRITERS[request.param]


def optimized(make=tiny.llama):
    model, inputs = make()
    nb.optimize(model)
    return model, inputs


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@contextlib.contextmanager
def room_for(size):
    """Writing past `size` bytes fails, as on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("make", [tiny.llama, tiny.flux])
def test_a_full_disk_is_an_os_error_and_changes_nothing(save, make, tmp_path):
    make()[0].save_pretrained(tmp_path)
    before, (model, _) = contents(tmp_path), optimized(make)
    with pytest.raises(OSError) as caught, room_for(100_000):
        save(model, tmp_path)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(tmp_path))
    assert contents(tmp_path) == before
    assert "quantization_config" not in model.config


def test_permissions_follow_the_umask_and_then_stay(save, tmp_path):
    def modes():
        return {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}

    model, _ = optimized()
    earlier = os.umask(0o022)
    try:
        save(model, tmp_path)
        assert modes() == {0o644}
        for path in tmp_path.iterdir():
            path.chmod(0o640)
        save(model, tmp_path)
        assert modes() == {0o640}
        model.save_pretrained(tmp_path, max_shard_size="200KB")
        assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("*.safetensors")} == {0o640}
    finally:
        os.umask(earlier)


KILLED = """
import os, signal, sys, torch, narrowbit as nb
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
nb.save(torch.nn.Linear(4, 4), sys.argv[1])
"""


def test_a_killed_save_keeps_the_old_file_and_the_next_cleans_up(tmp_path):
    nb.save(model := torch.nn.Linear(4, 4), tmp_path)
    before = contents(tmp_path)
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path], timeout=120).returncode == -signal.SIGKILL
    assert len(list(tmp_path.iterdir())) == 2
    assert (tmp_path / "narrowbit.safetensors").read_bytes() == before["narrowbit.safetensors"]
    nb.save(model, tmp_path)
    assert contents(tmp_path).keys() == before.keys()


def test_save_leaves_float_weights_and_never_hides_newer_ones(tmp_path):
    tiny.llama()[0].save_pretrained(tmp_path)
    floats, (model, inputs) = contents(tmp_path), optimized()
    nb.save(model, tmp_path)
    assert floats.items() < contents(tmp_path).items()
    assert torch.equal(tiny.run(nb.from_pretrained(tmp_path), inputs), tiny.run(model, inputs))

    os.utime(tmp_path / "narrowbit.safetensors", (0, 0))
    with pytest.raises(ValueError, match=r"narrowbit\.safetensors and the newer model\.safetensors"):
        nb.from_pretrained(tmp_path)
    loaded = nb.from_pretrained(tmp_path / "narrowbit.safetensors")
    assert torch.equal(tiny.run(loaded, inputs), tiny.run(model, inputs))


def test_older_files_and_shards_go(save, tmp_path):
    (old, _), (new, inputs) = optimized(), optimized()
    old.save_pretrained(tmp_path, max_shard_size="200KB")
    nb.save(torch.nn.Linear(4, 4), tmp_path)
    save(new, tmp_path)
    assert set(contents(tmp_path)) == {"config.json", "generation_config.json", "model.safetensors"}
    assert torch.equal(tiny.run(nb.from_pretrained(tmp_path), inputs), tiny.run(new, inputs))


def test_shards_of_two_saves_are_refused(tmp_path):
    for name in "ab":
        optimized()[0].save_pretrained(tmp_path / name, max_shard_size="200KB")
    shard = max((tmp_path / "b").glob("*.safetensors"))
    shard.replace(tmp_path / "a" / shard.name)
    with pytest.raises(ValueError, match="from another save"):
        nb.from_pretrained(tmp_path / "a")


def test_only_the_needed_files_are_downloaded(tmp_path, monkeypatch):
    import huggingface_hub
    from huggingface_hub.utils import filter_repo_objects

    (model, inputs), remote, cache = optimized(), tmp_path / "remote", tmp_path / "cache"
    model.save_pretrained(remote, max_shard_size="200KB")
    needed = set(contents(remote))
    (remote / "original").mkdir()
    for name in (
        "consolidated.safetensors",
        "original/model.safetensors",
        "original/config.json",
        "tokenizer_config.json",
    ):
        (remote / name).write_bytes(b"other")

    def download(_name, revision, **patterns):
        cache.mkdir(exist_ok=True)
        names = [str(path.relative_to(remote)) for path in remote.rglob("*.*")]
        for name in filter_repo_objects(names, **patterns):
            (cache / name).write_bytes((remote / name).read_bytes())
        return cache

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert torch.equal(tiny.run(nb.from_pretrained("someone/model"), inputs), tiny.run(model, inputs))
    assert set(contents(cache)) == needed
    (remote / "config.json").unlink(), shutil.rmtree(cache)
    with pytest.raises(FileNotFoundError, match="subfolder="):  # as at the top of a pipeline
        nb.from_pretrained("someone/pipeline")
    assert not list(cache.glob("*.safetensors"))
