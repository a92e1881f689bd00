// The tuning tables in force: the user's, over those that the program loaded, over the shipped ones.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/problem.hpp"
#include "dispatch/table.hpp"

namespace nb {

struct ShippedFile {
  std::string_view name;
  std::string_view json;
};

// Every file of the repository's tuning/ folder, embedded by the build.
std::span<const ShippedFile> shipped_files();

// NARROWBIT_TUNING_DIR, else narrowbit/tuning under XDG_CACHE_HOME or ~/.cache; empty with no home.
// Every *.json in it is read, once.
std::filesystem::path user_tuning_folder();

class Tuning {
 public:
  struct Found {
    Winner winner;
    std::string source;
  };

  explicit Tuning(std::span<const ShippedFile> shipped) : shipped_files_(shipped) {}

  // Every table's entry for the problem's key, the one that overrides the others first.
  std::vector<Found> find(const Device& device, const AnyProblem& problem);

  // Puts a table from memory in force, or throws.
  void load(std::string_view json, std::string_view source);

  // Saves one winner and returns the file: `output` if that is given, else the device's file in the
  // user's folder. Later calls in this process use the winner either way.
  std::filesystem::path store(const Device& device, const AnyProblem& problem, const Winner& winner,
                              const std::filesystem::path& output = {});

  // Saves a race's winner in a file that the user's other tables override, or if there can be none, keeps it
  // for this process. Returns its source.
  std::string store_raced(const Device& device, const AnyProblem& problem, const Winner& winner);

  // Warnings about tables wait for `give_warnings`, so that no handler runs under a lock. A source
  // is reported as stale once.
  void note_stale(const Found& found, std::string_view problem);
  void give_warnings();

  // Changes whenever a table does, so that plans made before are not used again.
  uint64_t generation() const { return generation_.load(std::memory_order_relaxed); }

 private:
  struct Layer {
    std::string source;
    Tables tables;
  };

  static void add(std::vector<Layer>& layers, std::string source, Tables tables);
  void read_new_sources();

  std::mutex mutex_;
  std::span<const ShippedFile> shipped_files_;  // those not parsed yet
  std::filesystem::path folder_;                // what `user_` was read from
  std::vector<Layer> shipped_, loaded_, user_;  // in each, later layers override earlier ones
  std::set<std::string> stale_sources_;
  std::vector<std::string> warnings_;
  std::atomic<uint64_t> generation_ = 0;
};

}  // namespace nb
