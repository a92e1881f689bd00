#include "core/threads.hpp"

#include <omp.h>

#include <algorithm>
#include <atomic>

#include "core/fork.hpp"

namespace nb {

int processor_count() {
  const ForkDelay delay;
  static const int count = omp_get_num_procs();
  return count;
}

int team_size(int requested) {
  if (is_forked_child()) return 1;
  return std::min(requested > 0 ? requested : omp_get_max_threads(), processor_count());
}

void run_tasks(int threads, int64_t count, void (*run)(const void*, int64_t, int), const void* closure) {
  if (threads == 1 || count <= 1) {
    for (int64_t index = 0; index < count; ++index) run(closure, index, 0);
    return;
  }
  // OpenMP's own guided schedule starts with a thread's whole share, which a slow core then holds up.
  std::atomic<int64_t> next = 0;
#pragma omp parallel num_threads(threads)
  {
    const int thread = omp_get_thread_num();
    while (true) {
      const int64_t length = std::max<int64_t>(1, (count - next.load()) / (2 * threads));
      const int64_t first = next.fetch_add(length);
      if (first >= count) break;
      for (int64_t index = first; index < std::min(first + length, count); ++index)
        run(closure, index, thread);
    }
  }
}

}  // namespace nb
