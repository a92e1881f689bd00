// The entry points that concern the whole library.
#include "api/guard.hpp"
#include "core/error.hpp"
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
