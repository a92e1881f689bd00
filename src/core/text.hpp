// String formatting. Only text.cpp compiles {fmt}'s implementation, which keeps builds short.
#pragma once

#include <fmt/base.h>

#include <string>
#include <string_view>

namespace nb {

std::string format_text(fmt::string_view pattern, fmt::format_args values);

template <class... Values>
std::string text(fmt::format_string<Values...> pattern, Values&&... values) {
  return format_text(pattern.get(), fmt::make_format_args(values...));
}

// Adds `item` to a list, after `separator` unless it is the first.
inline void append_item(std::string& list, std::string_view item, std::string_view separator = ", ") {
  list.append(list.empty() ? "" : separator).append(item);
}

}  // namespace nb
