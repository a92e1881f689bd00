// The command line, as a tool's name, its request's fields and how to print the result.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

namespace cli {

inline constexpr int kExitFailed = 1;
inline constexpr int kExitUsage = 2;

using Value =
    std::variant<bool, int64_t, double, std::string, std::vector<int64_t>, std::vector<std::string>>;

struct Command {
  std::string tool;
  std::map<std::string, Value> request;  // only what was given
  bool json = false;
  bool csv = false;
  bool markdown = false;
  bool verbose = false;
};

// An exit status instead, after printing help, the version or what is wrong.
std::variant<Command, int> parse_arguments(int count, char** arguments);

}  // namespace cli
