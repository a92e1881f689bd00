#include "arguments.hpp"

#include <narrowbit/narrowbit.h>

#include <CLI/CLI.hpp>

namespace cli {
namespace {

using Strings = std::vector<std::string>;

// A problem starts at each word that is not key=value, so that it needs no quotes.
Strings join_problems(const Strings& words) {
  Strings problems;
  for (const std::string& word : words) {
    const bool field = word.find('=') < word.find(' ');
    if (field && !problems.empty()) {
      problems.back() += " " + word;
    } else {
      problems.push_back(word);
    }
  }
  return problems;
}

// Adds a subcommand's options, each of which sets one field of the request.
class Tool {
 public:
  Tool(CLI::App& program, Command& command, const std::string& name, const std::string& summary)
      : app_(*program.add_subcommand(name, summary)), command_(command) {
    app_.callback([&command, name] { command.tool = name; });
    option<std::string>("--backend", "backend", "cuda, cudnn, cublaslt, vulkan or cpu");
    option<int64_t>("--device", "device", "The back end's device, counted from 0");
    json_ = app_.add_flag("--json", command.json, "Print one JSON object");
    app_.add_flag("-v,--verbose", command.verbose, "Print more");
  }

  template <class T>
  CLI::Option* option(const std::string& name, const std::string& field, const std::string& help) {
    return app_.add_option_function<T>(
        name, [&request = command_.request, field](const T& value) { request[field] = value; }, help);
  }

  template <class T>
  CLI::Option* list(const std::string& name, const std::string& field, const std::string& help) {
    return option<std::vector<T>>(name, field, help)->delimiter(',')->allow_extra_args(false);
  }

  CLI::Option* flag(const std::string& name, const std::string& field, bool value, const std::string& help) {
    return app_.add_flag_callback(
        name, [&request = command_.request, field, value] { request[field] = value; }, help);
  }

  void output_flag(const std::string& name, bool& value, const std::string& help) {
    app_.add_flag(name, value, help)->excludes(json_);
  }

  CLI::Option* problems() {
    return app_.add_option_function<Strings>(
        "problem",
        [&request = command_.request](const Strings& words) { request["problems"] = join_problems(words); },
        "Such as: linear m=1,16 n=1024 k=8192 weight=int4_group");
  }

  void filters() {
    list<std::string>("--kernel", "kernels", "Only kernels that match one of these globs");
    option<Strings>("--config", "configs", "Only configurations that match this glob; may be repeated")
        ->allow_extra_args(false);
  }

  void targets() {
    problems();
    list<std::string>("--suite", "suites", "Named sets of problems, as globs; `info` lists them");
    CLI::Option* model =
        option<std::string>("--model", "model", "Every layer of a named model, or of a config.json");
    for (CLI::Option* setting :
         {list<int64_t>("--tokens", "tokens", "Tokens per sequence; a list sweeps"),
          option<int64_t>("--batch", "batch", "Sequences (1)"),
          option<int64_t>("--tp", "tp", "Tensor-parallel ranks (1)"),
          option<int64_t>("--context", "context", "A decoder's keys, the cached ones included"),
          flag("--fused", "fused", true, "One layer for Q, K and V, and one for gate and up"),
          option<std::string>("--dtype", "dtype", "bf16, f16 or f32"),
          option<std::string>("--weight-format", "weight_format", "A format, none or auto"),
          option<std::string>("--input-format", "input_format", "A format, none or auto"),
          option<std::string>("--accumulate", "accumulate", "precise, fast or auto"),
          option<std::string>("--recipe", "recipe", "exact, int8, fp8, mxfp8 or auto")}) {
      setting->needs(model)->group("MODEL");
    }
  }

  void rounds() {
    option<int64_t>("--rounds", "rounds", "Rounds to take the median of (7)");
    option<double>("--round-ms", "round_ms", "Milliseconds of calls in one round (8)");
  }

 private:
  CLI::App& app_;
  Command& command_;
  CLI::Option* json_;
};

void add_tools(CLI::App& program, Command& command) {
  const std::string strides_help = "dense, padded, transposed or in_place";
  Tool info(program, command, "info", "Devices, back ends and kernels, and why any is absent");
  info.output_flag("--markdown", command.markdown, "Print a table of what runs where");

  Tool check(program, command, "check", "Run every kernel and configuration against the reference");
  CLI::Option* problem = check.problems();
  check.filters();
  check.option<std::string>("--op", "op", "Only this operation, such as linear or attention")
      ->excludes(problem);
  check.flag("--quick", "quick", true, "Four small cases per configuration");
  check.flag("--no-guards", "guards", false, "Allocate exact sizes, for a memory sanitizer");
  check.option<std::string>("--data", "data", "What fills the problem's tensors (normal)")->needs(problem);
  check.option<std::string>("--strides", "strides", strides_help)->needs(problem);

  Tool bench(program, command, "bench",
             "Time problems, suites or a model's layers beside the vendor's kernels");
  bench.targets();
  bench.filters();
  bench.rounds();
  bench.flag("--all-configs", "all_configs", true, "Time every kernel and configuration");
  bench.flag("--no-references", "references", false, "Leave out the vendor's kernels and the roofline");
  bench.flag("--no-check", "check", false, "Time results without checking them");
  bench.option<std::string>("--strides", "strides", strides_help);
  bench.output_flag("--csv", command.csv, "Print one CSV row per timing");

  Tool tune(program, command, "tune", "Find the fastest configurations and store them");
  tune.targets();
  tune.filters();
  tune.rounds();
  tune.option<double>("--budget", "budget", "Seconds to search for (120)");
  tune.option<std::string>("--output", "output", "Add the winners to this file, not to the user's tables");

  Tool(program, command, "explain", "Show which kernel runs a problem, why, and who refused").targets();
}

}  // namespace

std::variant<Command, int> parse_arguments(int count, char** arguments) {
  Command command;
  CLI::App program("Low-precision attention and linear kernels: check, measure and tune them.", "narrowbit");
  program.set_version_flag("--version", nb_version());
  program.require_subcommand(1);
  add_tools(program, command);
  try {
    program.parse(count, arguments);
  } catch (const CLI::ParseError& error) {
    return program.exit(error) == 0 ? 0 : kExitUsage;
  }
  return command;
}

}  // namespace cli
