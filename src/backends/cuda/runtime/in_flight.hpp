// What may still be written when a kernel starts early, by programmatic dependent launch. A kernel that knows
// an operand to be spared can read it before the previous one has ended.
//
// This is known only while a stream is being captured, where CUDA says which node the next kernel will
// follow, and only if that node is a launch of ours that has noted its writes.
#pragma once

#include <array>
#include <initializer_list>

#include "backends/cuda/runtime/launch.hpp"
#include "core/format.hpp"

namespace nb::gpu {

struct Bytes {
  const std::byte* first = nullptr;
  int64_t count = 0;

  static Bytes of(const TensorView& view) { return {view.data(), view.extent_bytes()}; }
  static Bytes of(const std::optional<TensorView>& view) { return view ? of(*view) : Bytes{}; }
};

// When a kernel lets the next one start: after it has waited for the previous one, or before.
enum class Release : uint8_t { after_waiting, at_once };

// Make one just before a launch.
class InFlight {
 public:
  explicit InFlight(const Queue& queue);

  // Whether no kernel that the next one may overlap writes any part of this.
  bool spares(const TensorView& tensor) const;
  bool spares(const MatrixView& matrix) const;

  // Just after that launch, with all that it writes.
  void note(Release release, std::initializer_list<Bytes> writes) const;

 private:
  struct Place {
    unsigned long long capture = 0;
    cudaGraphNode_t node = nullptr;  // null unless the next kernel follows exactly one

    bool operator==(const Place&) const = default;
  };

  struct Writes {
    Place after;  // has no node if they are unknown
    size_t count = 0;
    std::array<Bytes, 12> runs;
  };

  static Writes& last_noted();
  Place place() const;

  const Queue& queue_;
  Place place_;
};

}  // namespace nb::gpu
