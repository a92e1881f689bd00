#include "measure/array.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/host.hpp"

namespace nb::measure {
namespace {

constexpr int64_t kGuardBytes = 4096;
constexpr int64_t kRunBytes = 2 << 20;  // a tiled array repeats runs of this length from its first two
constexpr int64_t kAllocationAlignment = 256;

}  // namespace

Array::Array(const Site& site, std::string name, const TensorView& shape, Backing backing)
    : site_(site),
      name_(std::move(name)),
      shape_(shape),
      guard_(backing == Backing::guarded ? kGuardBytes : 0),
      extent_(shape.extent_bytes()),
      total_(std::max<int64_t>(first_element() + extent_ + guard_, 1)),
      made_(backing == Backing::tiled ? std::min(total_, 2 * kRunBytes) : total_),
      image_(std::make_unique_for_overwrite<std::byte[]>(total_)) {
  std::fill_n(image_.get(), made_, kPoison);
}

int64_t Array::rows() const {
  return std::accumulate(shape_.sizes.begin(), shape_.sizes.begin() + shape_.rank - 1, int64_t{1},
                         std::multiplies<>());
}

int64_t Array::distinct_rows() const {
  return made_ == total_ || rows() == 1 ? rows() : std::min(rows(), ceil_div(made_, row_offset(1)));
}

int64_t Array::row_offset(int64_t row) const {
  int64_t offset = 0;
  for (int axis = shape_.rank - 2; axis >= 0; --axis) {
    offset += row % shape_.sizes[axis] * shape_.pitch(axis);
    row /= shape_.sizes[axis];
  }
  return offset;
}

std::vector<int64_t> Array::index_at(int64_t offset) const {
  std::vector<int> axes(shape_.rank);
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::sort(axes, std::greater<>(), [&](int axis) { return shape_.strides[axis]; });
  std::vector<int64_t> index(shape_.rank);
  for (const int axis : axes) {
    if (shape_.sizes[axis] == 1) continue;
    index[axis] = offset / shape_.pitch(axis);
    offset %= shape_.pitch(axis);
  }
  return index;
}

TensorView Array::host() const {
  TensorView view = shape_;
  view.memory = {image_.get(), first_element()};
  return view;
}

TensorView Array::device(int copy) const {
  TensorView view = shape_;
  view.memory = {buffer_.get(), copy * round_up(total_, kAllocationAlignment) + first_element()};
  return view;
}

void Array::fill(const std::shared_ptr<const Pool>& pool) {
  if (extent_ == 0) return;
  Random random(std::hash<std::string>()(name_) + extent_);
  if (made_ < total_) {
    pool->fill({image_.get(), static_cast<size_t>(made_)}, random);
    return;
  }
  const size_t row_bytes = columns() * size_of(shape_.dtype);
  for (int64_t row = 0, count = rows(); row < count; ++row) pool->fill({host_row(row), row_bytes}, random);
}

void Array::set(int64_t row, int64_t column, double value) {
  store({{host_row(row)}, shape_.dtype}, column, static_cast<float>(value));
}

double Array::get(int64_t row, int64_t column) const { return load({{host_row(row)}, shape_.dtype}, column); }

void Array::poison_row(int64_t row) {
  std::fill_n(host_row(row), columns() * size_of(shape_.dtype), kPoison);
}

void Array::allocate(int copies) {
  buffer_ =
      site_.runtime.allocate(site_.device, (copies - 1) * round_up(total_, kAllocationAlignment) + total_);
}

void Array::upload(const Array& source, int copies) {
  const Memory base{buffer_.get()};
  const auto copy = [&](int64_t to, int64_t from, int64_t bytes) {
    site_.runtime.copy(site_.device, site_.stream.get(), base + to, base + from, bytes);
  };
  site_.runtime.upload(site_.device, base, {source.image_.get(), static_cast<size_t>(made_)});
  Random random(total_);
  for (int64_t at = made_; at < total_; at += kRunBytes) {
    copy(at, random() % kRunBytes / kAllocationAlignment * kAllocationAlignment,
         std::min(kRunBytes, total_ - at));
  }
  for (int index = 1; index < copies; ++index)
    copy(index * round_up(total_, kAllocationAlignment), 0, total_);
  if (made_ < total_ || copies > 1) site_.wait();
}

void Array::fetch_rows(int64_t first, int64_t count) {
  if (count == 0 || extent_ == 0) return;
  const int64_t begin = std::max(row_offset(first), made_ - first_element());
  const int64_t end = row_offset(first + count - 1) + columns() * size_of(shape_.dtype);
  if (begin < end)
    download(begin, {image_.get() + first_element() + begin, static_cast<size_t>(end - begin)});
}

std::vector<std::byte> Array::download() const {
  std::vector<std::byte> image(total_);
  download(-first_element(), image);
  return image;
}

void Array::download(int64_t offset, std::span<std::byte> to) const {
  site_.runtime.download(site_.device, to, device(0).memory + offset);
}

bool Array::guards_intact() const {
  std::vector<std::byte> guards(2 * guard_);
  if (guards.empty()) return true;
  download(-guard_, std::span(guards).first(guard_));
  download(extent_, std::span(guards).last(guard_));
  return std::ranges::count(guards, kPoison) == std::ssize(guards);
}

}  // namespace nb::measure
