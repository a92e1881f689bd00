#include "dispatch/table.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <random>

#include "dispatch/made_up.hpp"
#include "dispatch/tuning.hpp"
#include "support/errors.hpp"
#include "support/tuning_folder.hpp"

namespace nb {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

Tables kept() { return read_tables(SOURCE_FOLDER "/tests/dispatch/table_v1.json"); }

std::string edited(const std::string& from, const std::string& to) {
  std::string json = to_json(kept());
  for (size_t at = json.find(from); at != std::string::npos; at = json.find(from, at + to.size()))
    json.replace(at, from.size(), to);
  return json;
}

TEST(Table, AKeptFileOfVersion1StillReads) {
  const Table table = kept().at(DeviceId::of(made_up::card()));
  EXPECT_EQ(table.size(), 2);
  EXPECT_EQ(table.at("linear m=104 n=8 k=8 input=fp8_row weight=fp8_row"),
            (Winner{"own", "tiled", "slow", 0.001}));
}

TEST(Table, RoundTripsAnyText) {
  const Tables tables{{{DeviceKind::cpu, "a \"quoted\"\n[[[[[[[[[[[[[[[[[[ \\ name ®", 2},
                       {{"linear m=1 n=1 k=1", {"{}", "\\", "\""}}}},
                      {{DeviceKind::vulkan, "empty", 1}, {}}};
  EXPECT_EQ(parse_tables(to_json(tables), "test"), tables);
}

TEST(Table, AFileAsUsersSaveItReadsLikeACleanOne) {
  for (const std::string& json :
       {"\xef\xbb\xbf" + edited("\n", "\r\n"), edited("\"kind\"", R"("note": null, "kind")"),
        edited("m=104 n=8", "n=8  m=100")}) {
    EXPECT_EQ(parse_tables(json, "test"), kept()) << json;
  }
}

TEST(Table, RefusalsNameTheSourceAndTheCause) {
  const std::pair<std::string, const char*> cases[] = {
      {"", "empty input"},
      {"[]", "\"version\" is missing"},
      {edited("\"version\": 1", "\"version\": 2"), "\"version\" is 2; this build reads version 1"},
      {edited("132", "-1"), "\"processors\" is missing or is not a whole number"},
      {edited("132", "4294967428"), "\"processors\" is 4294967428"},
      {edited("cuda", "tpu"), R"("kind" is "tpu")"},
      {edited("\"slow\"", "null"), "\"config\" is missing or is not a string"},
      {edited("k=8", "k=eight"), "k is \"eight\""},
      {std::string(1 << 20, '['), "nests more than 16"},
      {std::string(kMaxTableBytes + 1, ' '), "larger than 16 MiB"},
  };
  for (const auto& refused : cases) {
    EXPECT_THAT(test::error_of([&] { parse_tables(refused.first, "t.json"); }),
                AllOf(HasSubstr("t.json"), HasSubstr(refused.second)));
  }
}

TEST(Table, MutatedFilesAreRefusedOrRoundTrip) {
  const std::string clean = to_json(kept());
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): repeatable on purpose
  int accepted = 0;
  for (int round = 0; round < 5000; ++round) {
    std::string json = clean;
    const size_t at = random() % json.size();
    if (round % 3 == 0) json[at] = static_cast<char>(random());
    if (round % 3 == 1) json.erase(at, random() % 8);
    if (round % 3 == 2) json.insert(at, clean.substr(random() % clean.size(), random() % 16));
    Tables tables;
    if (!test::error_of([&] { tables = parse_tables(json, "fuzz"); }).empty()) continue;
    ++accepted;
    ASSERT_EQ(parse_tables(to_json(tables), "again"), tables) << json;
  }
  EXPECT_TRUE(100 < accepted && accepted < 4000) << accepted;
}

TEST(TableFile, EightProcessesKeepAllTheirWinners) {
  constexpr int kWriters = 8;
  constexpr int kEach = 5;
  const test::TuningFolder folder;
  const auto problem = [](int index) { return LinearProblem{.m = 1, .n = index, .k = 1}; };
  std::vector<pid_t> writers;
  for (int writer = 0; writer < kWriters; ++writer) {
    writers.push_back(fork());
    if (writers.back() != 0) continue;
    Tuning tuning({});
    const std::string error = test::error_of([&] {
      for (int each = 0; each < kEach; ++each)
        tuning.store(made_up::card(), problem(writer * kEach + each), {"own", "tiled", "fast"});
    });
    _exit(error.empty() ? 0 : 1);
  }
  for (const pid_t writer : writers) {
    int status = -1;
    waitpid(writer, &status, 0);
    EXPECT_EQ(status, 0);
  }
  Tuning tuning({});
  for (int index = 0; index < kWriters * kEach; ++index)
    EXPECT_EQ(tuning.find(made_up::card(), problem(index)).size(), 1) << index;
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
}

TEST(TableFile, AnUnreadFileIsKeptWhenWinnersAreStored) {
  const test::TuningFolder folder;
  const test::Warnings warnings;
  const std::string newer = edited("\"version\": 1", "\"version\": 2");
  for (const std::string& unread : {newer, std::string("{")}) {
    folder.write("t.json", unread);
    add_to_file(folder.path() / "t.json", kept());
  }
  EXPECT_EQ(read_tables(folder.path() / "t.json"), kept());
  EXPECT_EQ(folder.read("t.json.unread1"), newer);
  EXPECT_EQ(folder.read("t.json.unread2"), "{");
  EXPECT_THAT(warnings.all(), ElementsAre(HasSubstr("t.json.unread1"), HasSubstr("t.json.unread2")));
}

TEST(TableFile, APathThatCannotHoldATableIsNamed) {
  const test::TuningFolder folder;
  folder.write("file", "");
  std::filesystem::create_directory(folder.path() / "folder");
  EXPECT_THAT(test::error_of([&] { add_to_file(folder.path() / "file/t.json", kept()); }),
              HasSubstr("t.json cannot be written"));
  EXPECT_THAT(test::error_of([&] { add_to_file(folder.path() / "folder", kept()); }),
              HasSubstr("folder is not a regular file"));
}

TEST(TableFile, TheUsersFolderFollowsTheEnvironment) {
  unsetenv("NARROWBIT_TUNING_DIR");
  setenv("HOME", "/home/someone", 1);
  setenv("XDG_CACHE_HOME", "", 1);
  EXPECT_EQ(user_tuning_folder(), "/home/someone/.cache/narrowbit/tuning");
  setenv("XDG_CACHE_HOME", "/cache", 1);
  EXPECT_EQ(user_tuning_folder(), "/cache/narrowbit/tuning");
}

}  // namespace
}  // namespace nb
