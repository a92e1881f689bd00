// Running a call on host tensors with every Vulkan kernel that takes it.
#pragma once

#include <gtest/gtest.h>

#include <functional>

#include "api/staging.hpp"
#include "core/backend.hpp"
#include "cpu/support.hpp"

namespace nb::vulkan_test {

using cpu_test::bytes_of;
using cpu_test::fill;
using cpu_test::poison;
using cpu_test::relative_error;

inline Runtime& runtime() { return *vulkan_backend().runtime; }
inline int device_index = 0;
inline const Device& device() { return runtime().devices()[device_index]; }

class VulkanTest : public cpu_test::CpuTest {
 protected:
  void SetUp() override {
    const Availability availability = vulkan_backend().availability();
    if (!availability.usable) GTEST_SKIP() << availability.detail;
  }

  TensorView constant(DType dtype, std::initializer_list<int64_t> sizes, float value) {
    const TensorView view = tensor(dtype, sizes);
    fill(view, [=](int64_t) { return value; });
    return view;
  }
};

inline std::vector<float> values_of(const TensorView& dense) {
  std::vector<float> values(dense.elements());
  for (size_t i = 0; i < values.size(); ++i) values[i] = load(dense, i);
  return values;
}

// Launches on tensors that are on the device, with a workspace full of 0xFF.
template <class Op>
void launch(const typename Op::Args& args, const Kernel<Op>& kernel, const Config& config) {
  const auto plan = kernel.plan(key_of(describe(args)), device(), config.name);
  const std::vector<std::byte> junk(plan->workspace_bytes(args), std::byte{0xFF});
  const Buffer workspace = runtime().allocate(device(), std::ssize(junk));
  runtime().upload(device(), {workspace.get()}, junk);
  plan->launch(args, {.workspace = {workspace.get()}});
}

// Calls `use` with the first configuration that ends in `suffix` of each kernel that takes the call.
template <class Op>
void for_each_kernel(const typename Op::Args& args,
                     const std::function<void(const Kernel<Op>&, const Config&)>& use,
                     std::string_view suffix = "") {
  const auto key = key_of(describe(args));
  int used = 0;
  for (const Kernel<Op>* kernel : vulkan_backend().kernels<Op>()) {
    if (kernel->refusal(key, device())) continue;
    for (const Config& config : kernel->configs(key, device())) {
      if (!config.name.ends_with(suffix)) continue;
      SCOPED_TRACE(std::string(kernel->name) + " " + config.name);
      use(*kernel, config);
      ++used;
      break;
    }
  }
  EXPECT_GT(used, 0);
}

// The same for host tensors: launches on copies of them, and calls `check` after each kernel.
template <class Op>
void on_every_kernel(typename Op::Args args, const std::function<void()>& check,
                     std::string_view suffix = "") {
  api::Staging staging;
  api::for_each_tensor(args, [&](std::string_view, TensorView& view, api::Access access) {
    if (view.extent_bytes() > 0) staging.add(view, access);
  });
  for_each_kernel<Op>(
      args,
      [&](const Kernel<Op>& kernel, const Config& config) {
        staging.upload(runtime(), device());
        api::for_each_tensor(args, [&](std::string_view, TensorView& view, api::Access access) {
          if (access != api::Access::write) return;
          runtime().upload(device(), view.memory, std::vector(view.extent_bytes(), std::byte{0xFF}));
        });
        launch(args, kernel, config);
        staging.download(runtime(), device());
        check();
      },
      suffix);
}

}  // namespace nb::vulkan_test
