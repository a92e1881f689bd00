// One cuBLASLt product, described in narrowbit's row-major terms: out = input @ weight^T.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "backends/vendor/library.hpp"
#include "core/tensor.hpp"

namespace nb::cublaslt {

const vendor::Library& library();

enum class Scaling : uint8_t { none, tensor, row, block, mx, nv };

struct Matmul {
  struct Side {
    DType dtype = DType::bf16;  // u8 stands for two e2m1 codes
    int64_t stride = 0;         // elements between rows, at least a row's length
    int alignment = 16;

    bool operator==(const Side&) const = default;
  };

  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Side input;
  Side weight;
  Side out;
  std::optional<Side> residual;
  Scaling scaling = Scaling::none;
  bool bias = false;  // of out's type
  bool gelu_tanh = false;
  bool fast = false;
  bool given_factors = false;  // whether Pointers has them

  bool operator==(const Matmul&) const = default;
};

// Scales and the bias are aligned to 16 bytes.
struct Pointers {
  const void* input = nullptr;
  const void* weight = nullptr;
  const void* input_scales = nullptr;
  const void* weight_scales = nullptr;
  const void* bias = nullptr;
  const void* residual = nullptr;
  void* out = nullptr;
  const float* factors = nullptr;  // on the device: of the product, and of the residual
};

struct Algorithm {
  std::array<uint64_t, 8> opaque{};  // a cublasLtMatmulAlgo_t
  int64_t workspace_bytes = 0;
};

// The heuristic's choice number `rank`, or its last if it has fewer. `device` must be current.
std::optional<Algorithm> choose(const Matmul& matmul, int device, int rank);

void run(const Matmul& matmul, const Algorithm& algorithm, const Pointers& pointers, void* workspace,
         int device, void* stream);

}  // namespace nb::cublaslt
