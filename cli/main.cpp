// The `narrowbit` program: a command line in, one call to the library's tools, text out.
#include <narrowbit/tools.h>

#include <cstdio>
#include <nlohmann/json.hpp>

#include "printers.hpp"
#include "terminal.hpp"

namespace cli {
namespace {

using nlohmann::json;

int on_event(const char* text, void* user) {
  Printer& printer = *static_cast<Printer*>(user);
  const json event = json::parse(text);
  if (event["event"] == "progress") note_step(event["step"]);
  clear_progress();
  if (event["event"] == "result") printer.result(event);
  if (event["event"] == "failure") printer.failure(event);
  if (event["event"] == "progress") printer.progress(event);
  std::fflush(stdout);
  if (event["event"] == "progress") draw_progress(event["share"], event["step"]);
  return interrupted() ? 1 : 0;
}

int complain(const char* message, int status) {
  std::fprintf(stderr, "narrowbit: %s\n", message);
  return status;
}

int run(const Command& command) {
  json request = json::object();
  for (const auto& [field, value] : command.request) {
    request[field] = std::visit([](const auto& given) { return json(given); }, value);
    if (request[field].is_number() && !std::isfinite(request[field].get<double>())) {
      return complain((field + " is not a finite number").c_str(), kExitUsage);
    }
  }
  std::string request_text;
  try {
    request_text = request.dump();
  } catch (const json::type_error&) {
    return complain("an argument is not UTF-8", kExitUsage);
  }

  const std::unique_ptr<Printer> printer = make_printer(command);
  handle_signals();
  const char* answer = nullptr;
  const nb_status status =
      nb_run_tool(command.tool.c_str(), request_text.c_str(), on_event, printer.get(), &answer);
  clear_progress();
  if (status != NB_OK) {
    return complain(nb_error_message(),
                    status == NB_INVALID_VALUE || status == NB_INVALID_TYPE ? kExitUsage : kExitFailed);
  }
  const json whole = json::parse(answer);
  printer->finish(whole);
  if (std::fflush(stdout) != 0) return complain("cannot write the output", kExitFailed);
  if (whole["interrupted"]) return complain("interrupted", kExitFailed);
  return whole["passed"] ? 0 : kExitFailed;
}

}  // namespace
}  // namespace cli

int main(int count, char** arguments) try {
  const auto parsed = cli::parse_arguments(count, arguments);
  if (const int* status = std::get_if<int>(&parsed)) return *status;
  return cli::run(std::get<cli::Command>(parsed));
} catch (const std::exception& error) {
  return cli::complain(error.what(), cli::kExitFailed);
}
