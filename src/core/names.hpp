// Reading the names that `name()` writes.
#pragma once

#include <string>
#include <string_view>

namespace nb {

// For every enumeration that has a `name()`, and FormatId. An unknown name throws an error that
// starts with `argument` and lists the choices.
template <class Enum>
Enum parse_name(std::string_view argument, std::string_view value);

// A caller's text for a message: in quotes, escaped, and cut short if it is long.
std::string in_quotes(std::string_view value);

}  // namespace nb
