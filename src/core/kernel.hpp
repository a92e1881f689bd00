// Kernels and their plans. `Op` is one of core/operations.hpp.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/device.hpp"
#include "core/takes.hpp"
#include "core/tensor.hpp"

namespace nb {

// What the caller lends to one launch.
struct Context {
  void* stream = nullptr;
  Memory workspace;  // aligned to 256 bytes; may hold anything
  int threads = 0;   // CPU only; 0 takes OpenMP's default
};

// Hands out aligned pieces of a workspace. Run over an empty Memory, it measures one.
class Workspace {
 public:
  static constexpr int64_t kAlignment = 256;

  explicit Workspace(Memory base = {}) : base_(base) {}
  Memory take(int64_t bytes) {
    const Memory piece = base_ + used_;
    used_ += round_up(bytes, kAlignment);
    return piece;
  }
  int64_t used() const { return used_; }

 private:
  Memory base_;
  int64_t used_ = 0;
};

// Immutable, and good for every call with the key that it was made for. It owns no device memory,
// and neither method allocates on the device or synchronises. Calls with nothing to write never
// reach a plan; calls with nothing to sum over (K = 0, no keys) do.
template <class Op>
class Plan {
 public:
  virtual ~Plan() = default;
  virtual int64_t workspace_bytes(const typename Op::Args& /*args*/) const { return 0; }
  virtual void launch(const typename Op::Args& args, const Context& context) const = 0;
};

struct Config {
  std::string name;    // stored in tuning tables; no spaces
  double seconds = 0;  // estimated; ranks configurations across one back end's kernels
  // The conformance check takes its sizes from this: (M, N, K) for linear, (queries, keys, 1) for
  // attention, (an expert's tokens, 1, 1) for experts, (rows, columns, 1) otherwise.
  std::array<int, 3> tile{1, 1, 1};
};

// All three functions receive a problem's key, never its exact sizes.
template <class Op>
struct Kernel {
  using Problem = typename Op::Problem;

  std::string_view name;
  Refusal (*refuses)(const Problem&, const Device&);
  // Never empty for a problem that the kernel takes. Equal estimates keep their order.
  std::vector<Config> (*configs)(const Problem&, const Device&);
  std::unique_ptr<Plan<Op>> (*plan)(const Problem&, const Device&, std::string_view config);
  Takes takes;  // dispatch joins other kernels to it for some of what it lacks

  // As `refuses`, which never sees a format or an option that `takes` lacks.
  Refusal refusal(const Problem& problem, const Device& device) const {
    Refusal reason = lacking(takes, problem);
    return reason ? reason : refuses(problem, device);
  }
};

}  // namespace nb
