// A tensor of a measurement, with the same geometry on the host and on the device.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/tensor.hpp"
#include "measure/pool.hpp"
#include "measure/site.hpp"

namespace nb::measure {

enum class Backing : uint8_t {
  guarded,  // made on the host, between bands of poison
  exact,    // the same without the bands, so that a sanitizer sees reads past the end
  tiled,    // only the start is made on the host, and the device repeats runs of it
};

class Array {
 public:
  // NaN in every float and scale type.
  static constexpr std::byte kPoison{0xFF};

  // `shape`'s offset counts from an aligned address. Everything starts as poison.
  Array(const Site& site, std::string name, const TensorView& shape, Backing backing);

  const std::string& name() const { return name_; }
  int64_t bytes() const { return extent_; }
  int64_t rows() const;
  int64_t columns() const { return shape_.sizes[shape_.rank - 1]; }

  // Rows past these hold no value that these do not.
  int64_t distinct_rows() const;

  // Bytes from the first element to a row, counted over all leading axes, and the way back.
  int64_t row_offset(int64_t row) const;
  std::vector<int64_t> index_at(int64_t offset) const;

  // Past the start of a tiled array, the host has only what was fetched.
  TensorView host() const;
  TensorView device(int copy) const;

  void fill(const std::shared_ptr<const Pool>& pool);
  void set(int64_t row, int64_t column, double value);
  double get(int64_t row, int64_t column) const;
  void poison_row(int64_t row);

  void allocate(int copies);
  // Sends `source`, this array or one of its geometry, to the first copies.
  void upload(const Array& source, int copies);

  // Makes the host's part of an input complete for `count` rows in a run.
  void fetch_rows(int64_t first, int64_t count);

  // The whole allocation of copy 0, guards included, and a run of it counted from the first element.
  std::vector<std::byte> download() const;
  void download(int64_t offset, std::span<std::byte> to) const;
  bool guards_intact() const;
  int64_t first_element() const { return guard_ + shape_.memory.offset; }

 private:
  std::byte* host_row(int64_t row) const { return image_.get() + first_element() + row_offset(row); }

  const Site& site_;
  std::string name_;
  TensorView shape_;
  int64_t guard_;
  int64_t extent_;  // from the first element to the end of the last
  int64_t total_;   // with the guards
  int64_t made_;    // of the total, on the host
  std::unique_ptr<std::byte[]> image_;
  Buffer buffer_;
};

}  // namespace nb::measure
