// Host tensors, and running a call on every CPU kernel that this machine can.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <random>
#include <vector>

#include "core/backend.hpp"
#include "core/host.hpp"
#include "reference/reference.hpp"

namespace nb::cpu_test {

inline const Device& device() { return cpu_backend().runtime->devices().front(); }

inline std::vector<std::byte> bytes_of(const TensorView& tensor) {
  return {tensor.data(), tensor.data() + tensor.extent_bytes()};
}

// Of all its parts.
inline std::vector<std::vector<std::byte>> bytes_of(const MatrixView& matrix) {
  std::vector<std::vector<std::byte>> parts;
  for_each_part(matrix, [&](std::string_view, const TensorView& part) { parts.push_back(bytes_of(part)); });
  return parts;
}

inline void poison(const TensorView& tensor) { std::memset(tensor.data(), 0xFF, tensor.extent_bytes()); }

// Sets each element of a dense tensor from its index.
inline void fill(const TensorView& tensor, const std::function<float(int64_t)>& value) {
  for (int64_t i = 0; i < tensor.elements(); ++i) store(tensor, i, value(i));
}

// Of a dense tensor, in the L2 norm.
inline double relative_error(const TensorView& found, const std::vector<double>& expected) {
  double difference = 0;
  double size = 1e-30;
  for (size_t i = 0; i < expected.size(); ++i) {
    const double value = load(found, i);
    if (value == expected[i] && std::isinf(value)) continue;
    difference += (value - expected[i]) * (value - expected[i]);
    size += expected[i] * expected[i];
  }
  return std::sqrt(difference / size);
}

// Launches each configuration of each kernel that takes the call, and calls `check` after each.
template <class Op>
void on_every_kernel(const typename Op::Args& args, const std::function<void()>& check, int threads = 0) {
  const auto key = key_of(describe(args));
  int launched = 0;
  for (const Kernel<Op>* kernel : cpu_backend().kernels<Op>()) {
    if (kernel->refusal(key, device())) continue;
    for (const Config& config : kernel->configs(key, device())) {
      SCOPED_TRACE(std::string(kernel->name) + " " + config.name);
      const auto plan = kernel->plan(key, device(), config.name);
      const int64_t bytes = plan->workspace_bytes(args);
      const Buffer workspace = cpu_backend().runtime->allocate(device(), bytes);
      std::memset(workspace.get(), 0xFF, bytes);
      plan->launch(args, {.workspace = {workspace.get()}, .threads = threads});
      check();
      ++launched;
    }
  }
  EXPECT_GT(launched, 0);
}

// Owns the tensors that a test makes. New ones are filled with 0xFF, which is NaN in every float type.
class CpuTest : public testing::Test {
 protected:
  TensorView tensor(DType dtype, std::initializer_list<int64_t> sizes) {
    TensorView view = TensorView::dense({}, dtype, sizes);
    view.memory.handle = memory_.emplace_back(view.extent_bytes() + 1, std::byte{0xFF}).data();
    return view;
  }

  float normal() { return normal_(random_); }

  TensorView normal(DType dtype, std::initializer_list<int64_t> sizes) {
    const TensorView view = tensor(dtype, sizes);
    fill(view, [&](int64_t) { return normal(); });
    return view;
  }

  MatrixView matrix(const Format& format, int64_t rows, int64_t columns) {
    MatrixView out = MatrixView::dense(format, rows, columns);
    for_each_part(out, [&](std::string_view, TensorView& part) {
      part = tensor(part.dtype, {part.sizes[0], part.sizes[1]});
    });
    return out;
  }

  MatrixView quantized(const Format& format, int64_t rows, int64_t columns) {
    const MatrixView out = matrix(format, rows, columns);
    reference::quantize({.input = normal(DType::f32, {rows, columns}), .out = out});
    return out;
  }

  MatrixView packed(const MatrixView& plain) {
    const Packer& packer = *cpu_backend().packer;
    const Packer::Shapes shapes = packer.shapes(*plain.format, plain.rows, plain.columns);
    MatrixView out = plain;
    out.layout = packer.layout;
    out.data = tensor(DType::u8, {shapes.data[0], shapes.data[1]});
    out.scales = tensor(DType::u8, {shapes.scales[0], shapes.scales[1]});
    if (plain.format->has_offsets()) out.offsets = tensor(DType::u8, {shapes.scales[0], shapes.scales[1]});
    packer.pack(plain, out, 0);
    return out;
  }

  static MatrixView floats(const TensorView& data) {
    return {.rows = data.sizes[0], .columns = data.sizes[1], .data = data};
  }

  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed): tests must repeat

 private:
  std::normal_distribution<float> normal_;
  std::deque<std::vector<std::byte>> memory_;
};

}  // namespace nb::cpu_test
