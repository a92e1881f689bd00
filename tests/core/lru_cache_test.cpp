#include "core/lru_cache.hpp"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <latch>
#include <stdexcept>
#include <thread>

namespace nb {
namespace {

TEST(LruCache, DropsTheLeastRecentAndKeepsHeldValuesAlive) {
  LruCache<int, int> cache(2);
  int builds = 0;
  const auto get = [&](int key) { return cache.get(key, [&] { return ++builds; }); };
  get(1);
  const auto held = get(2);
  get(1);
  get(3);
  EXPECT_EQ(cache.size(), 2);
  EXPECT_EQ(*get(1), 1);
  EXPECT_EQ(*held, 2);
  EXPECT_EQ(*get(2), 4);
}

TEST(LruCache, AFailedBuildIsTriedAgain) {
  LruCache<int, int> cache(2);
  EXPECT_THROW(cache.get(1, []() -> int { throw std::runtime_error("no"); }), std::runtime_error);
  EXPECT_EQ(*cache.get(1, [] { return 5; }), 5);
}

TEST(LruCache, ASlowBuildHoldsUpOnlyItsOwnKey) {
  LruCache<int, int> cache(4);
  std::latch building(1);
  std::latch other_served(1);
  const std::jthread slow([&] {
    cache.get(1, [&] {
      building.count_down();
      other_served.wait();
      return 10;
    });
  });
  building.wait();
  EXPECT_EQ(*cache.get(2, [] { return 20; }), 20);
  other_served.count_down();
  EXPECT_EQ(*cache.get(1, [] { return 11; }), 10);
}

TEST(LruCache, AChildForkedDuringABuildDoesNotWaitForIt) {
  LruCache<int, int> cache(4);
  std::latch building(1);
  const std::jthread slow([&] {
    cache.get(1, [&] {
      building.count_down();
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      return 10;
    });
  });
  building.wait();
  const pid_t child = fork();
  if (child == 0) {
    alarm(10);
    _exit(*cache.get(1, [] { return 11; }) + *cache.get(2, [] { return 20; }));
  }
  int status = -1;
  waitpid(child, &status, 0);
  ASSERT_TRUE(WIFEXITED(status));
  EXPECT_EQ(WEXITSTATUS(status), 30);
}

}  // namespace
}  // namespace nb
