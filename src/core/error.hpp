// The library's one exception, which the C entry points turn into a status, and its warnings.
#pragma once

#include <narrowbit/narrowbit.h>

#include <stdexcept>
#include <string>
#include <utility>

#include "core/text.hpp"

namespace nb {

class Error : public std::runtime_error {
 public:
  Error(nb_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  nb_status status() const { return status_; }

 private:
  nb_status status_;
};

// A message names the operation, the argument, its value and what was expected.
template <class... Values>
[[noreturn]] void fail(nb_status status, fmt::format_string<Values...> pattern, Values&&... values) {
  throw Error(status, text(pattern, std::forward<Values>(values)...));
}

using WarningHandler = void (*)(const char* message, void* user);
void set_warning_handler(WarningHandler handler, void* user);
void warn(const std::string& message);

}  // namespace nb
