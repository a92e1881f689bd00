// The tools' entry point: JSON to a request, and results to JSON.
#include <narrowbit/tools.h>

#include <nlohmann/json.hpp>

#include "api/guard.hpp"
#include "core/error.hpp"
#include "core/names.hpp"
#include "dispatch/backends.hpp"
#include "measure/check.hpp"
#include "measure/explain.hpp"
#include "measure/targets.hpp"
#include "measure/tune.hpp"

#define NB_TO_JSON NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE

namespace nb {
NB_TO_JSON(Device, index, name, architecture, processors, shared_memory, cache_bytes, memory_bytes, features)
}  // namespace nb

namespace nb::measure {
NB_TO_JSON(Failure, backend, kernel, config, command, message)
NB_TO_JSON(KernelResult, backend, device, op, kernel, skipped, configs, cases, failures, error, bound,
           seconds)
NB_TO_JSON(Timing, role, backend, kernel, config, problem, failure, error, seconds, spread, tflops, gbps,
           roofline, ratio)
NB_TO_JSON(BenchResult, device, group, label, problem, calls, refusal, timings)
NB_TO_JSON(GroupSummary, group, problems, timed, seconds, ratio, least_ratio)
NB_TO_JSON(Limits, copy_gbps, wide_tflops, narrow_tflops)
NB_TO_JSON(BenchSummary, passed, limits, groups)
NB_TO_JSON(Pick, backend, kernel, config, seconds)
NB_TO_JSON(TuneResult, label, problem, outcome, before, after, candidates, tried, rejected, table)
NB_TO_JSON(Option, backend, kernel, config, estimate)
NB_TO_JSON(Declined, backend, kernel, reason)
NB_TO_JSON(Explanation, label, problem, key, device, backend, kernel, config, source, candidates, refusals)
NB_TO_JSON(KernelInfo, op, name, configs, takes, refusal)
NB_TO_JSON(BackendInfo, name, vendor, usable, detail, devices, kernels)
}  // namespace nb::measure

namespace nb::api {
namespace {

using nlohmann::json;
using namespace measure;

bool fits(const json& value, const std::string& /*field*/) { return value.is_string(); }
bool fits(const json& value, bool /*field*/) { return value.is_boolean(); }
bool fits(const json& value, int64_t /*field*/) { return value.is_number_integer(); }
bool fits(const json& value, double /*field*/) { return value.is_number(); }
template <class T>
bool fits(const json& value, const std::vector<T>& /*field*/) {
  return value.is_array() && std::ranges::all_of(value, [](const json& item) { return fits(item, T()); });
}

Request read_request(std::string_view tool, const char* request_text) {
  json given = json::parse(request_text, nullptr, false);
  if (!given.is_object()) fail(NB_INVALID_VALUE, "{}: the request is not a JSON object", tool);
  const auto read = [&](const char* key, auto& field) {
    const auto value = given.find(key);
    if (value == given.end()) return;
    if (fits(*value, field)) {
      value->get_to(field);
    } else if (!value->is_null()) {
      fail(NB_INVALID_TYPE, "{}: {} has the wrong type; expected one like {}", tool, key, json(field).dump());
    }
    given.erase(value);
  };
  Request request;
#define NB_READ(field) read(#field, request.field);
  NLOHMANN_JSON_PASTE(NB_READ, backend, device, kernels, configs, problems, suites, data, strides, model,
                      tokens, batch, tp, context, fused, dtype, weight_format, input_format, accumulate,
                      recipe, op, quick, guards, all_configs, references, check, rounds, round_ms, budget,
                      output)
#undef NB_READ
  if (!given.empty()) fail(NB_INVALID_VALUE, "{}: unknown field {}", tool, in_quotes(given.begin().key()));
  validate(request);
  return request;
}

// Paths and device names need not be UTF-8.
std::string dump(const json& value) { return value.dump(-1, ' ', false, json::error_handler_t::replace); }

class Session {
 public:
  Session(nb_tool_callback callback, void* user) : callback_(callback), user_(user) {}

  std::string run(std::string_view tool, const Request& request) {
    try {
      dispatch(tool, request);
    } catch (const Interrupted&) {
      result_["interrupted"] = true;
    }
    return dump(result_);
  }

 private:
  void dispatch(std::string_view tool, const Request& request) {
    const Progress progress = [this](double share, const std::string& step) {
      if (send("progress", {{"share", share}, {"step", step}})) throw Interrupted();
    };
    const auto report = [this](const auto& item) { keep("result", "results", item); };
    if (tool == "info") {
      info(request, report);
      result_.update({{"passed", true},
                      {"suites", suite_names()},
                      {"models", model_names()},
                      {"tuning_folder", user_tuning_folder().string()}});
    } else if (tool == "check") {
      result_["failures"] = json::array();
      const auto failure = [this](const Failure& item) { keep("failure", "failures", item); };
      const bool passed = check(request, all_backends(), {progress, failure, report});
      result_["passed"] = passed;
    } else if (tool == "bench") {
      result_.update(bench(request, dispatcher(), backend_of(request), progress, report));
    } else if (tool == "tune") {
      const bool passed = tune(request, dispatcher(), backend_of(request), progress, report);
      result_["passed"] = passed;
    } else if (tool == "race") {
      const Backend& backend = backend_of(request);
      race(request, dispatcher(), backend, progress, report);
      const auto devices = backend.runtime ? backend.runtime->devices() : std::span<const Device>();
      result_.update({{"passed", true}, {"races", std::ranges::any_of(devices, races_on)}});
    } else if (tool == "explain") {
      const bool passed = explain(request, report);
      result_["passed"] = passed;
    } else {
      fail(NB_INVALID_VALUE, "tool is {}; expected info, check, bench, tune, race or explain",
           in_quotes(tool));
    }
  }

  // True if the caller asks to stop.
  bool send(const char* event, json item) const {
    if (callback_ == nullptr) return false;
    item["event"] = event;
    return callback_(dump(item).c_str(), user_) != 0;
  }

  void keep(const char* event, const char* list, const json& item) {
    result_[list].push_back(item);
    send(event, item);
  }

  nb_tool_callback callback_;
  void* user_;
  json result_{
      {"version", nb_version()}, {"passed", false}, {"interrupted", false}, {"results", json::array()}};
};

}  // namespace
}  // namespace nb::api

nb_status nb_run_tool(const char* tool, const char* request, nb_tool_callback callback, void* user,
                      const char** result) {
  using namespace nb::api;
  thread_local std::string latest;
  return guard([&] {
    const std::string_view name = &required({"nb_run_tool", "tool"}, tool);
    const char*& answer = required({"nb_run_tool", "result"}, result);
    latest =
        Session(callback, user).run(name, read_request(name, &required({"nb_run_tool", "request"}, request)));
    answer = latest.c_str();
  });
}
