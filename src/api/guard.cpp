#include "api/guard.hpp"

#include <new>
#include <string>

#include "core/error.hpp"

namespace nb::api {
namespace {

constexpr const char* kNoMemory = "out of host memory";

thread_local std::string message_storage;
thread_local const char* latest_message = "";

nb_status record(nb_status status, const char* message) noexcept {
  try {
    message_storage = message;
    latest_message = message_storage.c_str();
  } catch (const std::exception&) {
    latest_message = kNoMemory;
  }
  return status;
}

}  // namespace

nb_status record_failure() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return record(error.status(), error.what());
  } catch (const std::bad_alloc&) {
    return record(NB_OUT_OF_MEMORY, kNoMemory);
  } catch (const std::exception& error) {
    return record(NB_INTERNAL_ERROR, error.what());
  } catch (...) {
    return record(NB_INTERNAL_ERROR, "an unknown exception");
  }
}

void fail_null(const Label& label) { fail(NB_INVALID_VALUE, "{} is NULL", label.str()); }

void expect_struct_size(const Label& label, const void* given, size_t size, size_t known) {
  constexpr size_t kLargest = 1024;
  if (size == 0 || size % sizeof(size_t) != 0 || size > kLargest) {
    fail(NB_INVALID_VALUE, "{} has size {}; expected the struct's sizeof, {}", label.str(), size, known);
  }
  for (size_t byte = known; byte < size; ++byte) {
    if (static_cast<const char*>(given)[byte] != 0) {
      fail(NB_UNSUPPORTED, "{} sets a field that narrowbit {} does not have", label.str(), nb_version());
    }
  }
}

nb_context read_context(std::string_view op, const nb_context* context) {
  constexpr int kMaxThreads = 1024;
  if (!context) return {};
  const nb_context copy = read_struct({op, "context"}, context);
  if (copy.threads < 0 || copy.threads > kMaxThreads) {
    fail(NB_INVALID_VALUE, "{}: threads is {}; expected 0 to {}", op, copy.threads, kMaxThreads);
  }
  return copy;
}

}  // namespace nb::api

const char* nb_error_message() { return nb::api::latest_message; }
