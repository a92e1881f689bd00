"""Checks that includes go one way, as docs/architecture.md lays out."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SUFFIXES = {".h", ".hpp", ".cpp", ".cuh", ".cu"}
QUOTED_INCLUDE = re.compile(r'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)

CUDA = "src/backends/cuda"
KERNEL_PARTS = ["src/core", f"{CUDA}/runtime", f"{CUDA}/ptx", f"{CUDA}/tile", f"{CUDA}/linear"]
VENDOR_PARTS = [*KERNEL_PARTS, "src/backends/vendor"]

# What each folder may include besides itself and the public headers. The deepest folder decides.
ALLOWED = {
    "include": [],
    "cli": [],
    "python": [],
    "src/core": [],
    "src/reference": ["src/core"],
    "src/backends/cpu": ["src/core"],
    "src/backends/vulkan": ["src/core"],
    "src/backends/vendor": VENDOR_PARTS,
    "src/backends/cudnn": VENDOR_PARTS,
    "src/backends/cublaslt": VENDOR_PARTS,
    CUDA: [*KERNEL_PARTS, f"{CUDA}/sm80", f"{CUDA}/sm90"],
    f"{CUDA}/runtime": ["src/core", f"{CUDA}/ptx"],
    f"{CUDA}/ptx": [],
    f"{CUDA}/tile": ["src/core", f"{CUDA}/ptx"],
    f"{CUDA}/linear": KERNEL_PARTS,
    f"{CUDA}/attention": KERNEL_PARTS,
    f"{CUDA}/sm80": [*KERNEL_PARTS, f"{CUDA}/attention"],
    f"{CUDA}/sm90": [*KERNEL_PARTS, f"{CUDA}/attention"],
    "src/dispatch": ["src/core"],
    "src/measure": ["src/core", "src/dispatch", "src/reference"],
    "src/api": ["src/core", "src/dispatch", "src/measure", "src/backends/vulkan"],
}


def layer_of(file: Path) -> str | None:
    folders = (parent.as_posix() for parent in file.relative_to(ROOT).parents)
    return next((folder for folder in folders if folder in ALLOWED), None)


def faults_in(file: Path) -> list[str]:
    layer = layer_of(file)
    if layer is None:
        return ["its folder has no row in ALLOWED"]
    faults = []
    for name in QUOTED_INCLUDE.findall(file.read_text()):
        places = (folder / name for folder in (file.parent, ROOT / "src", ROOT))
        target = next((place.resolve() for place in places if place.exists()), None)
        if target is None:
            continue  # a dependency's, or made by the build
        if target.suffix == ".cu" or layer_of(target) not in (layer, "include", *ALLOWED[layer]):
            faults.append(f"{layer} may not include {name}")
    return faults


def main() -> int:
    folders = (ROOT / top for top in ("include", "cli", "python", "src"))
    files = sorted(file for folder in folders for file in folder.rglob("*") if file.suffix in SUFFIXES)
    faults = [f"{file.relative_to(ROOT)}: {fault}" for file in files for fault in faults_in(file)]
    print(*faults, f"{len(faults)} includes go the wrong way in {len(files)} files", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
