// The `narrowbit` program and the C entry point behind it, on the CPU back end.
#include <gmock/gmock.h>
#include <narrowbit/tools.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "support/tuning_folder.hpp"

namespace {

using nlohmann::json;
using testing::HasSubstr;

constexpr const char* kLinear = " linear m=2 n=64 k=128 input=f32 weight=int8_row --backend cpu";

struct Ended {
  int status = 0;  // as a shell gives it
  std::string out;
  std::string err;
};

class Program : public testing::Test {
 protected:
  // Sends `signal`, if there is one, after the first line of output.
  Ended run(const std::string& arguments, int signal = 0) {
    const std::string command = "echo $$; exec '" NARROWBIT_PROGRAM "' " + arguments + " 2>'" +
                                (folder.path() / "err").string() + "'";
    FILE* pipe = popen(command.c_str(), "r");  // NOLINT(bugprone-command-processor): as a user would
    std::array<char, 4096> line{};
    const int process = std::fgets(line.data(), line.size(), pipe) != nullptr ? std::stoi(line.data()) : 0;
    Ended ended;
    while (std::fgets(line.data(), line.size(), pipe) != nullptr) {
      if (signal != 0 && process > 0 && ended.out.empty()) kill(process, signal);
      ended.out += line.data();
    }
    const int status = pclose(pipe);
    ended.status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    ended.err = folder.read("err");
    return ended;
  }

  json run_json(const std::string& arguments) {
    const Ended ended = run(arguments + " --json");
    EXPECT_EQ(ended.status, 0);
    EXPECT_EQ(ended.err, "");  // no progress, since it is not a terminal
    return json::parse(ended.out);
  }

  nb::test::TuningFolder folder;
};

TEST_F(Program, InfoGivesEveryBackendADeviceOrAReason) {
  const json info = run_json("info");
  ASSERT_EQ(info["results"].size(), 5);
  for (const json& backend : info["results"]) {
    EXPECT_EQ(backend["usable"], !backend["devices"].empty());
    EXPECT_NE(backend["detail"], "");
  }
  EXPECT_THAT(run("info --backend cpu --markdown").out,
              HasSubstr("| `cpu` | merge | `merge_portable` | parts in bf16, f16, f32 |"));
}

TEST_F(Program, BadUsageExitsWithTwoAndNamesTheCause) {
  for (const auto& [arguments, cause] : std::initializer_list<std::pair<const char*, const char*>>{
           {"", "subcommand"},
           {"bench", "name a problem, a suite or a model"},
           {"bench --suite nothing", "no suite is named"},
           {"bench --tokens 4", "--model"},
           {"bench --model vit-b --tokens 0", "tokens is 0"},
           {"bench --model vit-b --weight-format int3", "weight_format"},
           {"bench linear m=1 n=1", "missing k"},
           {"bench linear m=0 n=1 k=1", "empty output"},
           {"bench --suite cpu-linear --json --csv", "excludes"},
           {"tune --model vit-b --budget nan", "budget"},
           {"tune --model vit-b --rounds 1", "at least 3"},
           {"check --op gemm", "quantize, linear, attention, merge"},
           {"info --backend metal", "metal"}}) {
    const Ended ended = run(arguments);
    EXPECT_EQ(ended.status, 2) << arguments;
    EXPECT_THAT(ended.err, HasSubstr(cause)) << arguments;
  }
}

TEST_F(Program, AProblemThatNoKernelTakesExitsWithOne) {
  for (const std::string tool : {"explain", "bench", "tune", "check"}) {
    EXPECT_EQ(run(tool + " linear m=1 n=8 k=8 weight=bf16 --backend cpu").status, 1) << tool;
  }
}

TEST_F(Program, BenchPrintsCsv) {
  const Ended ended = run(std::string("bench --csv --no-references --rounds 1 --round-ms 0.1") + kLinear);
  EXPECT_EQ(ended.status, 0);
  EXPECT_THAT(ended.out,
              testing::StartsWith("device,group,label,problem,calls,role,backend,kernel,config,seconds,"));
  EXPECT_THAT(ended.out,
              HasSubstr(R"("linear m=2 n=64 k=128 input=f32 weight=int8_row",1,"chosen","cpu","linear_)"));
  EXPECT_EQ(std::ranges::count(ended.out, '\n'), 2);
}

TEST_F(Program, TuneWritesTheOutputAndLeavesTheUsersFolder) {
  const std::string output = folder.path() / "for my app" / "table.json";
  const json tuned =
      run_json("tune --rounds 3 --round-ms 0.1 --output '" + output + "'" + kLinear)["results"][0];
  EXPECT_EQ(tuned["tried"], tuned["candidates"]);
  EXPECT_EQ(json::parse(folder.read(output))["version"], 1);
  EXPECT_EQ(run_json(std::string("explain") + kLinear)["results"][0]["source"], "cost model");
}

TEST_F(Program, CtrlCEndsATuneInOrder) {
  const Ended ended =
      run("tune --model llama3-8b --tokens 1,2,3,4,5,6 --tp 8 --backend cpu --rounds 3", SIGINT);
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.out, HasSubstr("problems improved"));
  EXPECT_EQ(ended.err, "narrowbit: interrupted\n");
}

TEST_F(Program, AKilledCheckNamesTheCaseThatWasRunning) {
  const Ended ended = run("check --backend cpu --kernel linear_portable --verbose", SIGTERM);
  EXPECT_EQ(ended.status, 128 + SIGTERM);
  EXPECT_THAT(ended.err, HasSubstr("during: narrowbit check linear m="));
}

TEST(Tools, RefuseAMalformedRequest) {
  const auto error_of = [](const char* tool, const char* request) {
    const char* result = nullptr;
    return nb_run_tool(tool, request, nullptr, nullptr, &result) == NB_OK ? ""
                                                                          : std::string(nb_error_message());
  };
  EXPECT_THAT(error_of("fly", "{}"), HasSubstr("expected info, check"));
  EXPECT_THAT(error_of("info", "[]"), HasSubstr("not a JSON object"));
  EXPECT_THAT(error_of("info", nullptr), HasSubstr("request"));
  EXPECT_THAT(error_of("bench", R"({"round": 3})"), HasSubstr("unknown field"));
  EXPECT_THAT(error_of("bench", R"({"tokens": 3})"), HasSubstr("tokens has the wrong type"));
  EXPECT_EQ(error_of("explain",
                     R"({"backend": "cpu", "output": null, "problems": ["merge parts=2 queries=1 dim=8"]})"),
            "");
}

}  // namespace
