#include "backends/cuda/runtime/in_flight.hpp"

#include <algorithm>
#include <span>

namespace nb::gpu {

InFlight::InFlight(const Queue& queue) : queue_(queue), place_(place()) {}

InFlight::Writes& InFlight::last_noted() {
  thread_local Writes writes;
  return writes;
}

InFlight::Place InFlight::place() const {
  if (queue_.device().architecture < 90) return {};
  cudaStreamCaptureStatus status{};
  Place found;
  const cudaGraphNode_t* nodes = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  size_t count = 0;
  check(cudaStreamGetCaptureInfo(queue_.stream(), &status, &found.capture, nullptr, &nodes, &edges, &count),
        "asking about a stream");
  if (status == cudaStreamCaptureStatusActive && count == 1) found.node = *nodes;
  return found;
}

bool InFlight::spares(const TensorView& tensor) const {
  const Writes& writes = last_noted();
  if (place_.node == nullptr || writes.after != place_) return false;
  const Bytes read = Bytes::of(tensor);
  return std::ranges::none_of(std::span(writes.runs).first(writes.count), [&](Bytes run) {
    return run.first < read.first + read.count && read.first < run.first + run.count;
  });
}

bool InFlight::spares(const MatrixView& matrix) const {
  bool spared = true;
  for_each_part(matrix, [&](std::string_view, const TensorView& part) { spared = spared && spares(part); });
  return spared;
}

void InFlight::note(Release release, std::initializer_list<Bytes> writes) const {
  if (place_.node == nullptr) return;
  Writes& noted = last_noted();
  const bool known = release == Release::after_waiting || noted.after == place_;
  if (release == Release::after_waiting) noted.count = 0;
  noted.after = {};
  if (!known) return;
  for (const Bytes run : writes) {
    if (run.count == 0) continue;
    if (noted.count == noted.runs.size()) return;
    noted.runs.at(noted.count++) = run;
  }
  noted.after = place();
}

}  // namespace nb::gpu
