// All that a kernel needs of Vulkan, without Vulkan's headers.
//
// Shaders reach memory by address, so no binding limit applies. Their grid is one-dimensional, and
// the first word of their push constants is the number of the dispatch's first workgroup: a long
// grid is cut into several dispatches, and submissions.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <type_traits>
#include <vector>

#include "core/kernel.hpp"

namespace nb::vulkan {

using Address = uint64_t;

// One shader, for devices without and with 64-bit integers.
struct SpirV {
  std::span<const uint32_t> int32;
  std::span<const uint32_t> int64;
};

inline constexpr size_t kPushConstantBytes = 128;  // the most that every device takes
inline constexpr int64_t kTexelViewAlignment = 256;

struct Program {
  SpirV code;
  std::vector<uint32_t> constants;  // specialization constants 0, 1, ...
  bool full_subgroups = false;
};

// Compiled once per device and program, and kept as long as the device.
struct Pipeline;
const Pipeline& compile(const Device& device, const Program& program);

// Each command waits for the ones before it.
class Commands {
 public:
  virtual ~Commands() = default;

  // Checks that the bytes lie in a buffer of this device, which then lives until the work is done.
  virtual Address address(Memory memory, int64_t bytes) = 0;
  Address address(const TensorView& view) { return address(view.memory, view.extent_bytes()); }
  Address address(const std::optional<TensorView>& view) { return view ? address(*view) : 0; }

  // Shows the bytes to the next dispatch as a texture, and returns the index of their first texel.
  virtual uint32_t bind_texels(Memory memory, int64_t bytes, int texel_bytes) = 0;

  // For parameters that do not fit in push constants.
  virtual void write(Memory to, std::span<const std::byte> from) = 0;

  // `operations` is the whole grid's arithmetic, roughly.
  template <class Parameters>
  void dispatch(const Pipeline& pipeline, const Parameters& parameters, int64_t groups, double operations) {
    static_assert(sizeof parameters <= kPushConstantBytes && offsetof(Parameters, first_group) == 0);
    dispatch_bytes(pipeline, std::as_bytes(std::span(&parameters, 1)), groups, operations);
  }

 private:
  virtual void dispatch_bytes(const Pipeline& pipeline, std::span<const std::byte> parameters, int64_t groups,
                              double operations) = 0;
};

// Puts one call on the context's stream or, if it has none, runs it and waits.
void enqueue(int device, const Context& context, const std::function<void(Commands&)>& call);

}  // namespace nb::vulkan
