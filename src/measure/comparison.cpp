#include "measure/comparison.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/host.hpp"
#include "core/text.hpp"

namespace nb::measure {
namespace {

constexpr int kShownElements = 6;
constexpr int64_t kLeastSample = 8;

std::string index_text(const std::vector<int64_t>& index) {
  std::string list;
  for (const int64_t position : index) list += text("{}{}", list.empty() ? "" : ", ", position);
  return "[" + list + "]";
}

// Counts wrong elements, and keeps their bounding box and the first few, from which a tile or a lane
// can be told.
class Faults {
 public:
  explicit Faults(const Array& array) : array_(array) {}

  void add(int64_t offset, const std::function<std::string()>& describe) {
    const std::vector<int64_t> index = array_.index_at(offset);
    if (count_ == 0) low_ = high_ = index;
    for (size_t axis = 0; axis < index.size(); ++axis) {
      low_[axis] = std::min(low_[axis], index[axis]);
      high_[axis] = std::max(high_[axis], index[axis]);
    }
    if (count_++ < kShownElements) first_ += text("\n  {} {}", index_text(index), describe());
  }
  int64_t count() const { return count_; }
  std::string where() const { return text("within {} to {}{}", index_text(low_), index_text(high_), first_); }

 private:
  const Array& array_;
  int64_t count_ = 0;
  std::vector<int64_t> low_;
  std::vector<int64_t> high_;
  std::string first_;
};

double element_at(DType dtype, const std::byte* element) {
  return load({{const_cast<std::byte*>(element)}, dtype}, 0);
}

template <class Bits>
bool any_above(const std::byte* row, int64_t count, Bits infinity) {
  Bits largest = 0;
  for (int64_t column = 0; column < count; ++column) {
    Bits bits;
    std::memcpy(&bits, row + column * sizeof(Bits), sizeof(Bits));
    largest = std::max(largest, static_cast<Bits>(bits << 1));
  }
  return largest > static_cast<Bits>(infinity << 1);
}

bool holds_nan(DType dtype, const std::byte* row, int64_t count) {
  if (dtype == DType::f32) return any_above<uint32_t>(row, count, 0x7F800000);
  return is_float(dtype) && any_above<uint16_t>(row, count, dtype == DType::f16 ? 0x7C00 : 0x7F80);
}

bool is_poison(std::byte byte) { return byte == Array::kPoison; }

std::string describe_value(DType dtype, const std::byte* element) {
  if (is_float(dtype) && std::all_of(element, element + size_of(dtype), is_poison))
    return "poison (unwritten?)";
  return text("{:.8g}", element_at(dtype, element));
}

std::vector<int64_t> sample(int64_t size, int64_t count) {
  std::vector<int64_t> chosen(count);
  Random random(size);
  // One from each of `count` equal runs, so that no tile is passed over by chance.
  for (int64_t run = 0; run < count; ++run) {
    const int64_t begin = run * size / count;
    chosen[run] = begin + static_cast<int64_t>(random() % ((run + 1) * size / count - begin));
  }
  if (count > 0) {
    chosen.front() = 0;
    chosen.back() = size - 1;
  }
  return chosen;
}

}  // namespace

void Verdict::join(const Verdict& other) {
  if (other.share() > share() || bound == 0) {
    error = other.error;
    bound = other.bound;
  }
  if (!other.passed()) failure += (passed() ? "" : "\n") + other.failure;
}

Verdict compare(const Expectation& expectation, const std::byte* first) {
  const auto& [output, tolerance, elements, nan_free] = expectation;
  const DType stored = output->host().dtype;
  const DType dtype = stored == DType::e4m3 && tolerance.error == 0 ? DType::u8 : stored;
  Faults faults(*output);
  double error_squares = 0;
  double value_squares = 0;
  double magnitude_squares = 0;
  for (const auto& [offset, value, magnitude] : elements) {
    const double got = element_at(dtype, first + offset);
    bool right = false;
    if (!std::isfinite(value)) {
      right = std::isnan(value) ? std::isnan(got) : got == value;
    } else if (tolerance.error == 0) {
      right = got == (is_float(dtype) ? rounded_to(dtype, value) : value);
    } else {
      const double allowed = tolerance.element * tolerance.error * std::max(std::abs(value), magnitude);
      right = std::isfinite(got) && !(std::abs(got - value) > allowed);
      if (std::isfinite(got)) error_squares += (got - value) * (got - value);
      value_squares += value * value;
      magnitude_squares += magnitude * magnitude;
    }
    if (right) continue;
    faults.add(offset, [&, at = offset, wanted = value] {
      return text("got {}, expected {:.8g}", describe_value(dtype, first + at), wanted);
    });
  }

  Verdict verdict;
  if (error_squares > 0)
    verdict.error = std::sqrt(error_squares / std::max(value_squares, magnitude_squares));
  // The bounds are for large tensors. An error taken from few values scatters about its mean.
  const auto count = static_cast<double>(std::max<size_t>(elements.size(), 1));
  const double scatter = 4 / std::sqrt(count) + (tolerance.draws > 0 ? 1 / std::sqrt(tolerance.draws) : 0);
  verdict.bound = tolerance.error * (1 + scatter);
  if (faults.count() == 0 && verdict.error <= verdict.bound) return verdict;

  verdict.failure = tolerance.error == 0 ? text("{}: must be exact", output->name())
                                         : text("{}: error {:.3g}, bound {:.3g}", output->name(),
                                                verdict.error, verdict.bound);
  if (faults.count() > 0) {
    verdict.failure +=
        text("; {} of {} checked elements are wrong, {}", faults.count(), elements.size(), faults.where());
  }
  return verdict;
}

Verdict inspect(const Expectation& expectation, std::span<const std::byte> image) {
  const Array& output = *expectation.output;
  const DType dtype = output.host().dtype;
  const int64_t row_bytes = output.columns() * size_of(dtype);
  std::vector<int64_t> starts(output.bytes() > 0 ? output.rows() : 0);
  for (size_t row = 0; row < starts.size(); ++row) starts[row] = output.row_offset(row);
  std::ranges::sort(starts);

  const std::byte* first = image.data() + output.first_element();
  Faults nans(output);
  int64_t strays = 0;
  int64_t first_stray = 0;
  const std::byte* gap = image.data();
  const auto end_gap = [&](const std::byte* end) {
    if (strays == 0) first_stray = std::find_if_not(gap, end, is_poison) - first;
    strays += (end - gap) - std::count(gap, end, Array::kPoison);
  };
  for (const int64_t start : starts) {
    end_gap(first + start);
    gap = first + start + row_bytes;
    if (!expectation.nan_free || !holds_nan(dtype, first + start, output.columns())) continue;
    for (int64_t at = start; at < start + row_bytes; at += size_of(dtype)) {
      if (holds_nan(dtype, first + at, 1)) nans.add(at, [&] { return describe_value(dtype, first + at); });
    }
  }
  end_gap(image.data() + image.size());

  Verdict verdict;
  if (nans.count() > 0)
    verdict.failure = text("{}: {} elements are NaN, {}", output.name(), nans.count(), nans.where());
  if (strays > 0) {
    const bool between = first_stray > 0 && first_stray < output.bytes();
    verdict.join({.failure = text("{}: {} bytes outside it were written, first at byte {} of {}{}",
                                  output.name(), strays, first_stray, output.bytes(),
                                  between ? ", which is " + index_text(output.index_at(first_stray)) : "")});
  }
  return verdict;
}

double rounding_error(DType dtype) {
  constexpr double kBf16 = 1.7e-3;
  if (dtype == DType::bf16) return kBf16;
  return dtype == DType::f16 ? kBf16 / (1 << 3) : kBf16 / (1 << 16);
}

double bound_for(DType dtype, double bf16_bound) {
  return std::hypot(std::sqrt(std::pow(bf16_bound, 2) - std::pow(rounding_error(DType::bf16), 2)),
                    rounding_error(dtype));
}

Grid sample_grid(int64_t rows, int64_t columns, const std::function<bool(double, double)>& affordable) {
  int64_t row_count = rows;
  int64_t column_count = columns;
  while (!affordable(row_count, column_count)) {
    int64_t& larger = row_count > column_count ? row_count : column_count;
    if (larger <= kLeastSample) break;
    larger = larger * 7 / 8;
  }
  return {sample(rows, row_count), sample(columns, column_count)};
}

}  // namespace nb::measure
