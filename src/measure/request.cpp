#include "measure/request.hpp"

#include <fnmatch.h>

#include <algorithm>

#include "core/error.hpp"
#include "core/names.hpp"
#include "dispatch/backends.hpp"

namespace nb::measure {
namespace {

size_t position(std::string_view argument, std::string_view value, std::span<const std::string_view> names) {
  const auto found = std::ranges::find(names, value);
  if (found != names.end()) return found - names.begin();
  std::string list;
  for (const std::string_view name : names) list += text("{}{}", list.empty() ? "" : ", ", name);
  fail(NB_INVALID_VALUE, "{} is {}; expected one of {}", argument, in_quotes(value), list);
}

void expect_range(std::string_view argument, double value, double least, double most) {
  if (value >= least && value <= most) return;
  fail(NB_INVALID_VALUE, "{} is {}; expected {} to {}", argument, value, least, most);
}

}  // namespace

void validate(const Request& request) {
  constexpr double kMostTokens = 1 << 24;
  named_backend(request);
  data_of(request);
  strides_of(request);
  if (!request.op.empty()) position("op", request.op, Operations::kNames);
  expect_range("device", request.device, 0, 1023);
  for (const int64_t tokens : request.tokens) expect_range("tokens", tokens, 1, kMostTokens);
  expect_range("context", request.context, 0, kMostTokens);
  expect_range("batch", request.batch, 1, 65536);
  expect_range("tp", request.tp, 1, 1024);
  expect_range("rounds", request.rounds, 1, 1000);
  expect_range("round_ms", request.round_ms, 0.01, 10000);
  expect_range("budget", request.budget, 0.001, 7 * 24 * 3600);
}

bool matches(const std::vector<std::string>& globs, std::string_view name) {
  const std::string whole(name);
  return globs.empty() || std::ranges::any_of(globs, [&](const std::string& glob) {
           return glob == whole || fnmatch(glob.c_str(), whole.c_str(), 0) == 0;
         });
}

Data data_of(const Request& request) { return static_cast<Data>(position("data", request.data, kDataNames)); }

Strides strides_of(const Request& request) {
  return static_cast<Strides>(position("strides", request.strides, kStridesNames));
}

const Backend* named_backend(const Request& request) {
  return request.backend.empty() ? nullptr : &find_backend(request.backend);
}

const Backend& backend_of(const Request& request) {
  if (const Backend* named = named_backend(request)) return *named;
  const Backend& gpu = own_backend(DeviceKind::cuda);
  return gpu.availability().usable ? gpu : own_backend(DeviceKind::cpu);
}

}  // namespace nb::measure
