// Timing. Calls go through rotating copies of their tensors, so that caches are cold, and are
// recorded once, so that the host's time stays out.
#pragma once

#include <functional>
#include <vector>

#include "measure/site.hpp"

namespace nb::measure {

struct Work {
  std::function<void(int copy)> launch;  // puts one call on the site's stream
  int copies = 1;
};

// How many copies of a call's tensors it takes to defeat the caches.
int copies_for(int64_t bytes);

// A device copy that reads and writes this many bytes in all.
Work copy_work(const Site& site, int64_t bytes);

class Timer {
 public:
  // Records about `seconds` of calls, and warms them up.
  Timer(const Site& site, const Work& work, double seconds);

  void run_round() { samples_.push_back(replay_() / calls_); }

  // Of the seconds per call over the rounds so far.
  double quantile(double share) const;
  double median() const { return quantile(0.5); }

 private:
  void record(const Site& site, const Work& work, int calls);

  Replay replay_;
  int calls_ = 0;
  std::vector<double> samples_;
};

// Whose turn it is among `count` contenders. Every other round runs backwards, because a card that is
// reaching its power limit slows from one turn to the next.
inline size_t contender_at(int64_t round, size_t turn, size_t count) {
  return round % 2 == 0 ? turn : count - 1 - turn;
}

}  // namespace nb::measure
