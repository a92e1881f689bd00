// A cuDNN attention graph for one exact shape. No frontend type appears here: its headers take long to
// compile, so only graph.cpp includes them.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>

#include "backends/vendor/library.hpp"
#include "core/attention.hpp"

namespace nb::cudnn {

const vendor::Library& library();

// The library's own, and whether the frontend finds the shared CUDA runtime that it calls.
Availability availability();

struct GraphSpec {
  struct Tensor {
    DType dtype = DType::bf16;
    std::array<int64_t, 4> sizes{};
    std::array<int64_t, 4> strides{};

    bool operator==(const Tensor&) const = default;
  };

  int device = 0;
  int architecture = 0;
  Recipe recipe = Recipe::exact;
  Tensor query, key, value, out;
  bool causal = false;
  CausalAlign align = CausalAlign::top_left;
  bool lengths = false;
  bool lse = false;

  bool operator==(const GraphSpec&) const = default;
};

// A graph's operands, all in device memory but `scale`. A graph ignores those that it lacks.
enum class Slot : uint8_t {
  query,
  key,
  value,
  out,
  lse,
  scale,          // f32, in host memory
  query_lengths,  // i32 [batch]
  key_lengths,
  query_scales,  // fp8: one f32 each. mxfp8: ScaleTiles per batch entry and head
  key_scales,
  value_scales,
  weight_scale,  // fp8: the f32 scale of the softmax's weights, and its inverse
  weight_inverse,
  out_inverse,  // fp8: an f32 that multiplies the output
  amax,         // 8-bit recipes: room for the two maxima that cuDNN reports
  out_amax,
  count,
};

struct Operands {
  std::array<void*, static_cast<size_t>(Slot::count)> pointers{};

  void*& operator[](Slot slot) { return pointers[static_cast<size_t>(slot)]; }
};

// The frontend's complaint about `spec`, or nothing. Needs no GPU.
Refusal validate(const GraphSpec& spec);

// `spec.device` must be current for each call.
class Graph {
 public:
  explicit Graph(const GraphSpec& spec);

  int64_t workspace_bytes() const;
  void run(const Operands& operands, void* workspace, void* stream) const;

 private:
  struct Built;
  std::shared_ptr<Built> built_;
};

}  // namespace nb::cudnn
