#include "core/turn.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace nb {

void expect_hadamard(int64_t hadamard, int64_t columns) {
  if (hadamard == 0) return;
  if (std::ranges::count(kHadamardSizes, hadamard) == 0)
    fail(NB_INVALID_VALUE, "hadamard is {}; expected 32, 64, 128 or 256", hadamard);
  if (columns % hadamard != 0)
    fail(NB_INVALID_VALUE, "hadamard is {}; expected a divisor of the {} columns", hadamard, columns);
}

template <class T>
void turn(std::span<T> values, int hadamard) {
  if (hadamard == 0) return;
  for (size_t distance = hadamard / 2; distance > 0; distance /= 2) {
    for (size_t first = 0; first < values.size(); first += 2 * distance) {
      for (size_t index = first; index < first + distance; ++index) {
        const T a = values[index];
        const T b = values[index + distance];
        values[index] = a + b;
        values[index + distance] = a - b;
      }
    }
  }
  for (T& value : values) value *= turn_factor<T>(hadamard);
}

template void turn(std::span<float>, int);
template void turn(std::span<double>, int);

}  // namespace nb
