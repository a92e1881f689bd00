# The C++ linters for scripts/lint, and the compiler cache for CI.
channels: [conda-forge, nodefaults]
dependencies:
  - ccache =4
  - clang-22 =22.1
  - clang-tools =22.1
