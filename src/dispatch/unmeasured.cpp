#include "dispatch/unmeasured.hpp"

namespace nb {
namespace {

constexpr int kHopper = 90;
constexpr int64_t kLeastRacedQueries = 129;  // fewer decode, and their keys change with every call

// The last fills any card, so longer inputs rank kernels as it does.
int64_t typical_tokens(int64_t tokens) {
  if (tokens <= 16) return tokens <= 8 ? 1 : 16;
  int64_t typical = 64;
  while (typical < 4096 && tokens > 2 * typical) typical *= 4;
  return typical;
}

}  // namespace

bool is_unmeasured(const Device& device) {
  return device.kind == DeviceKind::cuda && device.architecture != kHopper;
}

std::optional<LinearProblem> stand_in(LinearProblem problem) {
  problem.m = typical_tokens(problem.m);
  return key_of(problem);
}

std::optional<AttentionProblem> stand_in(AttentionProblem problem) {
  // A language model's prompts differ in length, and a race cannot see what each new one costs cuDNN.
  if (problem.queries < kLeastRacedQueries || problem.keys <= 16 || problem.visibility.causal) return {};
  problem.queries = typical_tokens(problem.queries);
  problem.keys = typical_tokens(problem.keys);
  return key_of(problem);
}

}  // namespace nb
