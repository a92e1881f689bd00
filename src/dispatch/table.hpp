// Tuning tables and their files. A file holds the tables of any number of devices.
#pragma once

#include <compare>
#include <cstddef>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "core/device.hpp"

namespace nb {

// The same chip with another number of SMs is another device.
struct DeviceId {
  DeviceKind kind = DeviceKind::cpu;
  std::string name;
  int processors = 0;

  static DeviceId of(const Device& device) { return {device.kind, device.name, device.processors}; }
  auto operator<=>(const DeviceId&) const = default;
};

struct Winner {
  std::string backend;
  std::string kernel;  // Candidate::name()
  std::string config;
  double seconds = 0;  // as measured; for the reader only

  bool operator==(const Winner&) const = default;
};

using Table = std::map<std::string, Winner>;  // by to_text(key_of(problem))
using Tables = std::map<DeviceId, Table>;

inline constexpr int kTableVersion = 1;
inline constexpr size_t kMaxTableBytes = size_t{16} << 20;

// Both throw an error that starts with the source's name and gives the cause.
Tables parse_tables(std::string_view json, std::string_view source);
Tables read_tables(const std::filesystem::path& file);

std::string to_json(const Tables& tables);

// Entries of `added` replace those for the same device and problem.
void merge_tables(Tables& tables, const Tables& added);

// Adds `tables` to those in `file`, atomically, and safely beside other threads and processes. A
// file that cannot be read is kept under another name, with a warning.
void add_to_file(const std::filesystem::path& file, const Tables& tables);

}  // namespace nb
