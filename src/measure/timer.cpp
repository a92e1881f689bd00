#include "measure/timer.hpp"

#include <algorithm>
#include <cmath>

#include "measure/array.hpp"

namespace nb::measure {
namespace {

constexpr int64_t kRotatedBytes = 200'000'000;
constexpr int kMostCalls = 1024;
constexpr int kProbeCalls = 16;
constexpr double kShortCall = 200e-6;   // seconds; the cost of starting a replay shows beside it
constexpr double kRotationStretch = 6;  // a round may be this much longer, to reach every copy

}  // namespace

int copies_for(int64_t bytes) {
  return static_cast<int>(
      std::min<int64_t>(ceil_div(kRotatedBytes, std::max<int64_t>(bytes, 1)), kMostCalls));
}

Work copy_work(const Site& site, int64_t bytes) {
  const int copies = copies_for(bytes);
  const int64_t half = round_up(ceil_div(bytes, 2), 16);
  const auto array = std::make_shared<Array>(
      site, "copy", TensorView::dense({}, DType::u8, {2, round_up(half, 256)}), Backing::tiled);
  array->fill(float_pool(DType::f32, Distribution::normal, 1, 0));
  array->allocate(copies);
  array->upload(*array, copies);
  return {[=, &site](int copy) {
            const TensorView halves = array->device(copy);
            site.runtime.copy(site.device, site.stream.get(), halves.memory + halves.pitch(0), halves.memory,
                              half);
          },
          copies};
}

Timer::Timer(const Site& site, const Work& work, double seconds) {
  record(site, work, 1);
  double call = replay_();
  if (call < kShortCall) {
    record(site, work, kProbeCalls);
    replay_();
    call = replay_() / kProbeCalls;
  }
  const double fitting = seconds / std::max(call, 1e-9);
  const double calls = std::max(fitting, std::min<double>(work.copies, kRotationStretch * fitting));
  record(site, work, static_cast<int>(std::clamp<double>(std::round(calls), 1, kMostCalls)));
  replay_();
}

void Timer::record(const Site& site, const Work& work, int calls) {
  calls_ = calls;
  // The replay holds the work, and through it the plan and its memory.
  const Replay replay = site.runtime.record(site.device, site.stream.get(), [work, calls] {
    for (int call = 0; call < calls; ++call) work.launch(call % work.copies);
  });
  replay_ = [work, replay] { return replay(); };
}

double Timer::quantile(double share) const {
  std::vector<double> sorted = samples_;
  std::ranges::sort(sorted);
  const double at = share * static_cast<double>(sorted.size() - 1);
  return std::lerp(sorted[std::floor(at)], sorted[std::ceil(at)], at - std::floor(at));
}

}  // namespace nb::measure
