# Sourced by the other scripts. All that they install goes into .venv/ and build/ in the checkout.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

root=$PWD
build=$root/build/dev
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
export CMAKE_BUILD_PARALLEL_LEVEL=$jobs
unset PYTHONDONTWRITEBYTECODE # packages are compiled at their first import, not when installed

if command -v ccache > /dev/null; then
  export CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache
fi

step() { printf '\n== %s (at %d s)\n' "$1" "$SECONDS" >&2; }

# Installs one of pyproject.toml's dependency groups into an environment, .venv by default, and activates that.
install_group() {
  local env=${2:-$root/.venv} python=${PYTHON:-python3}
  local stamp=$env/$1-from-pyproject.toml
  if ! cmp -s pyproject.toml "$stamp"; then
    step "Installing the Python packages of the $1 group"
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "narrowbit needs Python 3.11; set PYTHON")'
    [[ -x $env/bin/pip ]] || "$python" -m venv "$env"
    "$env/bin/pip" install --quiet 'pip>=25.1'
    "$env/bin/pip" install --quiet --no-compile --upgrade --group "$1"
    cp pyproject.toml "$stamp"
  fi
  export VIRTUAL_ENV=$env PATH=$env/bin:$PATH
}

# The user's own tuning tables must not steer the tests.
own_tuning_folder() {
  NARROWBIT_TUNING_DIR=$(mktemp -d)
  export NARROWBIT_TUNING_DIR
  trap 'rm -r "$NARROWBIT_TUNING_DIR"' EXIT
}

run_pytest() {
  OMP_WAIT_POLICY=passive pytest --numprocesses "$jobs" --dist worksteal "$@"
}

# Builds in build/dev, which every script shares, and installs the package as editable. The argument
# says whether to build the C++ tests too. CMAKE_ARGS may hold more options.
install_narrowbit() {
  step "Building narrowbit"
  pip install --verbose --no-build-isolation --no-deps --editable . -Cbuild-dir="$build" \
    -Ccmake.define.NARROWBIT_TESTS="$1" -Ccmake.define.NARROWBIT_BUILD_ENV="$root/build/env" 2>&1 |
    sed -u '/^ *\(-- Install\|-- Set \|-- Up-to\|Removing\|Created\|Stored\|changing\)/d'
}
