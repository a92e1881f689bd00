#define FMT_HEADER_ONLY
#include "core/text.hpp"

#include <fmt/format.h>

namespace nb {

std::string format_text(fmt::string_view pattern, fmt::format_args values) {
  return fmt::vformat(pattern, values);
}

}  // namespace nb
