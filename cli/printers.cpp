#include "printers.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>

namespace cli {
namespace {

using fmt::println;
using nlohmann::json;

std::string str(const json& object, const char* key) { return object.at(key); }
int64_t count(const json& object, const char* key) { return object.at(key); }
std::string list(const json& words, const char* separator = ", ") {
  return fmt::to_string(fmt::join(words.get<std::vector<std::string>>(), separator));
}

// A dash where the number is unknown.
std::string number(const json& value, const char* pattern, double factor = 1) {
  return value.is_null() ? "-" : fmt::format(fmt::runtime(pattern), value.get<double>() * factor);
}
std::string microseconds(const json& seconds) { return number(seconds, "{:.2f}", 1e6); }

std::string candidate(const json& item) {
  return fmt::format("{} {} {}", str(item, "backend"), str(item, "kernel"), str(item, "config"));
}

std::string titled(const json& result) {
  const std::string label = str(result, "label");
  return label.empty() ? str(result, "problem") : fmt::format("{}: {}", label, str(result, "problem"));
}

void print_indented(const std::string& lines) {
  std::istringstream stream(lines);
  for (std::string line; std::getline(stream, line);) println("    {}", line);
}

class JsonPrinter : public Printer {
  void finish(const json& whole) override { println("{}", whole.dump(2)); }
};

class InfoPrinter : public Printer {
 public:
  explicit InfoPrinter(bool verbose) : verbose_(verbose) {}

 private:
  void result(const json& backend) override {
    println("{}: {}{}", str(backend, "name"),
            backend["usable"] ? "" : "not usable: ", str(backend, "detail"));
    for (const json& device : backend["devices"]) {
      println("  device {}: {}, {} processors, {} GB{}{}", count(device, "index"), str(device, "name"),
              count(device, "processors"), number(device["memory_bytes"], "{:.1f}", 1e-9),
              device["features"].empty() ? "" : ", ", list(device["features"]));
    }
    for (const json& kernel : backend["kernels"]) {
      const size_t configs = kernel["configs"].size();
      const std::string state = configs > 0
                                    ? fmt::format("{} configuration{}", configs, configs == 1 ? "" : "s")
                                    : str(kernel, "refusal");
      println("  {:<10}{:<32} {}", str(kernel, "op"), str(kernel, "name"), state);
      if (verbose_ && configs > 0)
        println("    configurations: {}\n    takes: {}", list(kernel["configs"]),
                list(kernel["takes"], "; "));
    }
  }
  void finish(const json& whole) override {
    println("\nsuites: {}\nmodels: {}\ntuning folder: {}\nversion: {}", list(whole["suites"]),
            list(whole["models"]), str(whole, "tuning_folder"), str(whole, "version"));
  }

  bool verbose_;
};

class MarkdownPrinter : public Printer {
  void finish(const json& whole) override {
    println("| Back end | Operation | Kernel | Takes |\n|---|---|---|---|");
    for (const json& backend : whole["results"]) {
      for (const json& kernel : backend["kernels"]) {
        const std::string absent = backend["usable"] ? str(kernel, "refusal") : str(backend, "detail");
        println("| `{}` | {} | `{}` | {} |", str(backend, "name"), str(kernel, "op"), str(kernel, "name"),
                kernel["takes"].empty() ? absent : list(kernel["takes"], "; "));
      }
    }
  }
};

class CheckPrinter : public Printer {
 public:
  explicit CheckPrinter(bool verbose) : verbose_(verbose) {}

 private:
  static constexpr int kDetailedFailures = 2;  // per configuration

  void progress(const json& event) override {
    if (verbose_) println("{}", str(event, "step"));
  }
  void failure(const json& event) override {
    const std::string message = str(event, "message");
    const bool whole = verbose_ || shown_[candidate(event)]++ < kDetailedFailures;
    println("FAIL {}", str(event, "command"));
    print_indented(whole ? message : message.substr(0, message.find('\n')));
  }
  void result(const json& kernel) override {
    const std::string name =
        fmt::format("{:<9}{:<10}{:<30}", str(kernel, "backend"), str(kernel, "op"), str(kernel, "kernel"));
    if (const std::string reason = str(kernel, "skipped"); !reason.empty())
      return println("skip {} {}", name, reason);
    const std::string error = kernel["bound"] == 0
                                  ? ""
                                  : fmt::format("error {} of {}", number(kernel["error"], "{:.2e}"),
                                                number(kernel["bound"], "{:.2e}"));
    println("{} {} {:>3} configs {:>5} cases {:>3} failed {:>5} s  {}",
            kernel["failures"] == 0 ? "ok  " : "FAIL", name, count(kernel, "configs"), count(kernel, "cases"),
            count(kernel, "failures"), number(kernel["seconds"], "{:.1f}"), error);
    cases_ += count(kernel, "cases");
  }
  void finish(const json& whole) override {
    println("{} cases, {} failed", cases_, whole["failures"].size());
  }

  bool verbose_;
  int64_t cases_ = 0;
  std::map<std::string, int> shown_;
};

class BenchPrinter : public Printer {
  static constexpr const char* kRow = "{:>10} {:>7} {:>8} {:>7} {:>8} {:>6} {:>8}  {}";

  void result(const json& result) override {
    if (!std::exchange(started_, true)) {
      println("{}", str(result, "device"));
      println(kRow, "us", "spread", "TFLOP/s", "GB/s", "roofline", "ratio", "error",
              "kernel (* chosen, = reference)");
    }
    if (const std::string group = str(result, "group"); std::exchange(group_, group) != group)
      println("\n[{}]", group);
    println("{}{}", titled(result),
            result["calls"] == 1 ? "" : fmt::format("  (x{})", count(result, "calls")));
    print_indented(str(result, "refusal"));
    std::vector<json> timings = result["timings"];
    std::ranges::stable_sort(timings, {}, [](const json& timing) {
      return std::pair(timing["role"] == "reference",
                       timing["seconds"].is_null() ? 0 : timing["seconds"].get<double>());
    });
    for (const json& timing : timings) {
      const char mark = timing["role"] == "chosen" ? '*' : (timing["role"] == "reference" ? '=' : ' ');
      const std::string other =
          timing["problem"] == result["problem"] ? "" : fmt::format("  ({})", str(timing, "problem"));
      println(kRow, timing["seconds"].is_null() ? "FAILED" : microseconds(timing["seconds"]),
              number(timing["spread"], "{:.1f}%", 100), number(timing["tflops"], "{:.4g}"),
              number(timing["gbps"], "{:.4g}"), number(timing["roofline"], "{:.0f}%", 100),
              number(timing["ratio"], "{:.3f}"), number(timing["error"], "{:.1e}"),
              fmt::format("{} {}{}", mark, candidate(timing), other));
      print_indented(str(timing, "failure"));
    }
  }
  void finish(const json& whole) override {
    if (!whole.contains("groups")) return;
    println("");
    for (const json& group : whole["groups"]) {
      println("{:<24} {} of {} timed, {} us in all, ratio {} (geometric mean), least {}", str(group, "group"),
              count(group, "timed"), count(group, "problems"), microseconds(group["seconds"]),
              number(group["ratio"], "{:.3f}"), number(group["least_ratio"], "{:.3f}"));
    }
    const json& limits = whole["limits"];
    if (limits["copy_gbps"].is_null()) return;
    println("roofline: copy {} GB/s, float product {} TFLOP/s, 8-bit product {} TFLOP/s",
            number(limits["copy_gbps"], "{:.4g}"), number(limits["wide_tflops"], "{:.4g}"),
            number(limits["narrow_tflops"], "{:.4g}"));
  }

  bool started_ = false;
  std::string group_;
};

// No cell holds text that the user wrote: problems are printed in their own normal form.
class CsvPrinter : public Printer {
  void finish(const json& whole) override {
    const std::array outer{"device", "group", "label", "problem", "calls"};
    const std::array inner{"role",   "backend", "kernel",   "config", "seconds", "spread",
                           "tflops", "gbps",    "roofline", "ratio",  "error",   "failure"};
    println("{},{},timed_problem", fmt::join(outer, ","), fmt::join(inner, ","));
    for (const json& result : whole["results"]) {
      json timings = result["timings"];
      if (!str(result, "refusal").empty()) timings.push_back({{"failure", result["refusal"]}});
      for (json& timing : timings) {
        for (const char* key : outer) cell(result[key], ',');
        for (const char* key : inner) cell(timing[key], ',');
        cell(timing["problem"], '\n');
      }
    }
  }

  static void cell(const json& value, char end) {
    if (value.is_string()) std::cout << std::quoted(value.get<std::string>(), '"', '"');
    if (value.is_number()) std::cout << value;
    std::cout << end;
  }
};

class TunePrinter : public Printer {
  void result(const json& result) override {
    const json& before = result["before"];
    const json& after = result["after"];
    println("{}", titled(result));
    if (result["outcome"] == "refused") return println("  no kernel takes it; `narrowbit explain` says why");
    println("  {}: {}, {} us; {} of {} candidates tried", str(result, "outcome"), candidate(after),
            microseconds(after["seconds"]), count(result, "tried"), count(result, "candidates"));
    if (result["outcome"] == "improved")
      println("  before: {}, {} us", candidate(before), microseconds(before["seconds"]));
    for (const json& rejected : result["rejected"]) println("  rejected: {}", rejected.get<std::string>());
  }
  void finish(const json& whole) override {
    const json& results = whole["results"];
    const auto improved =
        std::ranges::count_if(results, [](const json& result) { return result["outcome"] == "improved"; });
    const auto stored =
        std::ranges::find_if(results, [](const json& result) { return !str(result, "table").empty(); });
    println("{} of {} problems improved{}", improved, results.size(),
            stored == results.end() ? "" : "; saved in " + str(*stored, "table"));
  }
};

class ExplainPrinter : public Printer {
 public:
  explicit ExplainPrinter(bool verbose) : verbose_(verbose) {}

 private:
  static constexpr size_t kShownCandidates = 5;

  void result(const json& result) override {
    println("{}\n  device:  {}\n  key:     {}", titled(result), str(result, "device"), str(result, "key"));
    if (str(result, "kernel").empty()) {
      println("  runs:    nothing; no kernel takes it");
    } else {
      println("  runs:    {}\n  source:  {}", candidate(result), str(result, "source"));
    }
    const json& candidates = result["candidates"];
    const size_t shown = verbose_ ? candidates.size() : std::min(candidates.size(), kShownCandidates);
    for (size_t index = 0; index < shown; ++index) {
      println("  option:  {}, estimated at {} us", candidate(candidates[index]),
              microseconds(candidates[index]["estimate"]));
    }
    if (shown < candidates.size())
      println("           and {} more, which --verbose lists", candidates.size() - shown);
    for (const json& refusal : result["refusals"]) {
      const std::string kernel = str(refusal, "kernel");
      println("  refused: {}{}{}: {}", str(refusal, "backend"), kernel.empty() ? "" : " ", kernel,
              str(refusal, "reason"));
    }
  }

  bool verbose_;
};

}  // namespace

std::unique_ptr<Printer> make_printer(const Command& command) {
  if (command.json) return std::make_unique<JsonPrinter>();
  if (command.csv) return std::make_unique<CsvPrinter>();
  if (command.markdown) return std::make_unique<MarkdownPrinter>();
  if (command.tool == "info") return std::make_unique<InfoPrinter>(command.verbose);
  if (command.tool == "check") return std::make_unique<CheckPrinter>(command.verbose);
  if (command.tool == "bench") return std::make_unique<BenchPrinter>();
  if (command.tool == "tune") return std::make_unique<TunePrinter>();
  return std::make_unique<ExplainPrinter>(command.verbose);
}

}  // namespace cli
