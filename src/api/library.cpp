// The entry points that concern the whole library.
#include "api/call.hpp"
#include "api/guard.hpp"
#include "core/error.hpp"
#include "dispatch/defaults.hpp"
#include "dispatch/dispatcher.hpp"

const char* nb_version() { return NARROWBIT_VERSION; }

void nb_set_warning_handler(void (*handler)(const char* message, void* user), void* user) {
  nb::set_warning_handler(handler, user);
}

nb_status nb_load_tuning_table(const char* json, size_t bytes, const char* name) {
  return nb::api::guard([&] {
    nb::api::required({"load_tuning_table", "json"}, json);
    nb::dispatcher().tuning().load({json, bytes}, name ? name : "table in memory");
  });
}

nb_status nb_default_layer(const DLTensor* input, const char* weight_format, const nb_context* context,
                           nb_layer_defaults* defaults) {
  using namespace nb;
  constexpr std::string_view kOp = "default_layer";
  return api::guard([&] {
    api::Descriptors descriptors(kOp);
    const DType dtype = descriptors.rows("input", input).dtype;
    expect_float({kOp, "input"}, dtype);
    const api::Target target = api::find_target(kOp, descriptors, api::read_context(kOp, context));
    const Format weight = weight_format ? parse_format("default_layer: weight_format", weight_format)
                                        : default_weight(*target.device);
    const auto [codes, rows] = layer_defaults(*target.device, dtype, weight);
    // NOLINTBEGIN(bugprone-suspicious-stringview-data-usage): names are string literals
    api::required({kOp, "defaults"}, defaults) = {name(weight).data(), codes ? name(*codes).data() : nullptr,
                                                  name(Accumulate::precise).data(), rows};
    // NOLINTEND(bugprone-suspicious-stringview-data-usage)
  });
}

int32_t nb_default_hadamard(int64_t columns) { return nb::default_hadamard(columns); }
