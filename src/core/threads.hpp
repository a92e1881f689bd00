// The one place where work meets OpenMP's threads, which PyTorch shares.
#pragma once

#include <cstdint>

namespace nb {

// The processors that this process could run on when it first asked.
int processor_count();

// The threads for a call that asked for `requested`, where 0 takes OpenMP's default: at most
// processor_count(), and one in a forked child, where libgomp would wait for threads that are gone.
int team_size(int requested);

// What converting one element costs, in multiply-adds.
inline constexpr int64_t kElementCost = 8;

// One thread if `operations` multiply-adds end sooner than the others wake. Never a size in between:
// libgomp ends the threads that a smaller team leaves out, and has to start them again.
inline int team_size(int requested, int64_t operations) {
  return operations < (int64_t{1} << 17) ? 1 : team_size(requested);
}

// How many tasks keep a team busy to the end.
inline int64_t tasks_for(int threads) { return threads == 1 ? 1 : 4 * threads; }

void run_tasks(int threads, int64_t count, void (*run)(const void*, int64_t, int), const void* closure);

// Calls task(index, thread), which must not throw, for each index below `count`. A thread takes
// neighbouring indices, in runs that shorten toward the end.
template <class Task>
void parallel_for(int threads, int64_t count, const Task& task) {
  const auto run = [](const void* closure, int64_t index, int thread) {
    (*static_cast<const Task*>(closure))(index, thread);
  };
  run_tasks(threads, count, run, &task);
}

}  // namespace nb
