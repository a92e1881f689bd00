// A device as plain data, so that selection can be tested on machines that lack it.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>

namespace nb {

enum class DeviceKind : uint8_t { cpu, cuda, vulkan };

std::string_view name(DeviceKind kind);

struct Device {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;
  std::string name;
  int architecture = 0;       // CUDA: 10 * major + minor
  int processors = 1;         // SMs, or CPU threads
  int64_t shared_memory = 0;  // the most that one block may use
  int64_t cache_bytes = 0;    // the last level
  int64_t memory_bytes = 0;
  double memory_rate = 0;                       // its peak, in bytes a second; 0 if unknown
  std::set<std::string, std::less<>> features;  // each back end names its own, such as "avx2"

  bool has(std::string_view feature) const { return features.contains(feature); }
};

}  // namespace nb
