"""Runs clang-tidy, in parallel, on each of the project's C++ and CUDA files in a build."""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def nvcc_as_clang(command: list[str]) -> list[str]:
    """Keeps nvcc's include paths and definitions. The host pass parses device code too."""
    nvcc = next(Path(word) for word in command if Path(word).name == "nvcc")
    toolkit = nvcc.resolve().parent.parent
    flags = ["-xcuda", "--cuda-host-only", "--cuda-gpu-arch=sm_90a", f"--cuda-path={toolkit}"]
    flags += ["-Wno-unknown-cuda-version", "-std=c++20", "-isystem", f"{toolkit}/include/cccl"]
    for word, following in zip(command, [*command[1:], ""], strict=True):
        if word == "-isystem":
            flags += [word, following]
        elif word.startswith(("-I", "-D")):
            flags.append(word)
    return flags


def clang_flags(entry: dict[str, str]) -> list[str]:
    command = shlex.split(entry["command"])
    if entry["file"].endswith(".cu"):
        return nvcc_as_clang(command)
    flags = [*command[1 : command.index("-o")], "-w"]
    if "-fopenmp" in command:  # borrow GCC's omp.h, less one attribute that clang rejects
        headers = subprocess.check_output([command[0], "-print-file-name=include"], text=True).strip()
        flags += ["-idirafter", headers, "-D__malloc__(...)="]
    return flags


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a folder with compile_commands.json")
    parser.add_argument("paths", type=Path, nargs="*", default=[ROOT], help="only files under these")
    parser.add_argument("--program", default="clang-tidy")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    build = options.build.resolve()
    program = os.path.abspath(shutil.which(options.program) or parser.error(f"no {options.program} found"))

    def wanted(file: Path) -> bool:
        generated = file.is_relative_to(build)
        return not generated and any(file.is_relative_to(path.resolve()) for path in options.paths)

    # A file that is built once per instruction set is read once, as the last.
    entries = {entry["file"]: entry for entry in json.loads((build / "compile_commands.json").read_text())}
    chosen = [entry for file, entry in entries.items() if wanted(Path(file).resolve())]

    def passes(entry: dict[str, str]) -> bool:
        command = [program, "--quiet", entry["file"], "--", *clang_flags(entry)]
        result = subprocess.run(command, cwd=entry["directory"], capture_output=True, text=True)
        if result.returncode != 0:
            print(result.stdout or result.stderr, flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(passes, chosen))
    print(f"clang-tidy: {results.count(False)} of {len(results)} files have findings")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
