# Sourced by the other scripts. All that they install goes into .venv/ and build/ in the checkout.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

root=$PWD
build=$root/build/dev
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
export CMAKE_BUILD_PARALLEL_LEVEL=$jobs
unset PYTHONDONTWRITEBYTECODE # packages are compiled at their first import, not when installed

step() { printf '\n== %s (at %d s)\n' "$1" "$SECONDS" >&2; }

# Installs one of pyproject.toml's dependency groups into .venv, and activates that.
install_group() {
  local stamp=.venv/$1-from-pyproject.toml python=${PYTHON:-python3}
  if ! cmp -s pyproject.toml "$stamp"; then
    step "Installing the Python packages"
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "narrowbit needs Python 3.11; set PYTHON")'
    [[ -x .venv/bin/pip ]] || "$python" -m venv .venv
    .venv/bin/pip install --quiet 'pip>=25.1'
    .venv/bin/pip install --quiet --no-compile --group "$1"
    cp pyproject.toml "$stamp"
  fi
  export VIRTUAL_ENV=$root/.venv PATH=$root/.venv/bin:$PATH
}

# Builds in build/dev, which every script shares, and installs the package as editable. The argument
# says whether to build the C++ tests too. CMAKE_ARGS may hold more options.
install_narrowbit() {
  step "Building narrowbit"
  if command -v ccache > /dev/null; then
    export CCACHE_BASEDIR=$root CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache
  fi
  pip install --verbose --no-build-isolation --no-deps --editable . -Cbuild-dir="$build" \
    -Ccmake.define.NARROWBIT_TESTS="$1" -Ccmake.define.NARROWBIT_BUILD_ENV="$root/build/env" 2>&1 |
    sed -u '/^ *\(-- Install\|-- Set \|-- Up-to\|Removing\|Created\|Stored\|changing\)/d'
}
