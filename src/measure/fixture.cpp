#include "measure/fixture.hpp"

#include <algorithm>
#include <utility>

namespace nb::measure {
namespace {

constexpr int kFullAlignment = 16;
constexpr int64_t kRowGap = 48;  // bytes; keeps alignment, and is no power of two

}  // namespace

TensorView view_of(const Array& array, int copy) { return copy == kHost ? array.host() : array.device(copy); }

std::optional<TensorView> view_of(const Array* array, int copy) {
  if (array == nullptr) return std::nullopt;
  return view_of(*array, copy);
}

std::vector<Array*> Matrix::parts() const {
  std::vector<Array*> all{data, scales, offsets, tensor_scale};
  std::erase(all, nullptr);
  return all;
}

MatrixView Matrix::view(int copy) const {
  MatrixView matrix = shape;
  matrix.data = view_of(*data, copy);
  if (scales != nullptr) matrix.scales = view_of(*scales, copy);
  if (offsets != nullptr) matrix.offsets = view_of(*offsets, copy);
  if (tensor_scale != nullptr) matrix.tensor_scale = view_of(*tensor_scale, copy);
  return matrix;
}

Array& Tensors::strided(std::string name, DType dtype, std::initializer_list<int64_t> sizes, int alignment) {
  const int element = size_of(dtype);
  alignment = std::max(alignment, element);
  TensorView shape = TensorView::dense({nullptr, alignment % kFullAlignment}, dtype, sizes);
  int64_t pitch = round_up(std::max<int64_t>(shape.sizes[shape.rank - 1], 1) * element, alignment);
  if (strides_ == Strides::padded || strides_ == Strides::in_place) pitch += kRowGap;
  std::array<int, 3> inner_first{2, 1, 0};
  if (strides_ == Strides::transposed) std::swap(inner_first[0], inner_first[1]);
  for (const int axis : inner_first) {
    if (axis >= shape.rank - 1) continue;
    shape.strides[axis] = pitch / element;
    pitch *= std::max<int64_t>(shape.sizes[axis], 1);
  }
  return arrays_.emplace_back(site_, std::move(name), shape, backing_);
}

Array& Tensors::dense(std::string name, DType dtype, std::initializer_list<int64_t> sizes) {
  return arrays_.emplace_back(site_, std::move(name), TensorView::dense({}, dtype, sizes),
                              backing_ == Backing::tiled ? Backing::exact : backing_);
}

Matrix Tensors::matrix(const std::string& name, int64_t rows, int64_t columns, const Operand& operand) {
  const auto& format = operand.format;
  const int64_t width = format ? format->row_bytes(columns) : columns;
  Matrix matrix{{rows, columns, format}};
  matrix.data = operand.layout == Layout::plain
                    ? &strided(name, operand.dtype, {rows, width}, operand.alignment)
                    : &dense(name, operand.dtype, {rows, width});
  if (format) {
    const auto per_block = [&](const char* part) {
      return &dense(name + part, format->scale_dtype(),
                    {format->scale_rows(rows), format->scale_columns(columns)});
    };
    matrix.scales = per_block(" scales");
    if (format->has_offsets()) matrix.offsets = per_block(" offsets");
    if (format->has_tensor_scale()) matrix.tensor_scale = &dense(name + " tensor_scale", DType::f32, {1, 1});
  }
  return matrix;
}

void Tensors::input(const Matrix& matrix) {
  for (Array* part : matrix.parts()) input(*part);
}

void Tensors::output(const Matrix& matrix) {
  for (Array* part : matrix.parts()) output(*part);
}

void Tensors::output(Array& array, const Array* initial) {
  outputs_.push_back({&array, initial != nullptr ? initial : &array});
}

int64_t Tensors::bytes() const {
  int64_t bytes = 0;
  for (const Array* array : inputs_) bytes += array->bytes();
  for (const Output& output : outputs_) bytes += output.array->bytes();
  return bytes;
}

void Tensors::upload(int copies) {
  for (Array* array : inputs_) {
    array->allocate(copies);
    array->upload(*array, copies);
  }
  for (const auto& [array, initial] : outputs_) {
    array->allocate(copies);
    if (initial != array) array->upload(*initial, copies);
  }
}

void Tensors::reset_outputs() {
  for (const auto& [array, initial] : outputs_) array->upload(*initial, 1);
}

Snapshot Tensors::snapshot() const {
  Snapshot images;
  for (const Output& output : outputs_) images.push_back(output.array->download());
  return images;
}

Verdict Tensors::judge(const std::vector<Expectation>& expectations, const Snapshot& snapshot) const {
  Verdict verdict;
  for (const Expectation& expectation : expectations) {
    const auto& image =
        snapshot[std::ranges::find(outputs_, expectation.output, &Output::array) - outputs_.begin()];
    verdict.join(inspect(expectation, image));
    verdict.join(compare(expectation, image.data() + expectation.output->first_element()));
  }
  return verdict;
}

Verdict spot_check(const std::vector<Expectation>& expectations) {
  constexpr int64_t kWindow = 256 << 10;  // costs about as much as the smallest download
  Verdict verdict;
  for (const Expectation& expectation : expectations) {
    const Array& output = *expectation.output;
    const auto sparse = std::make_unique_for_overwrite<std::byte[]>(output.bytes());
    int64_t begin = 0;
    int64_t end = 0;
    for (const Expected& element : expectation.elements) {
      if (element.offset >= begin && element.offset < end) continue;
      begin = element.offset;
      end = std::min(begin + kWindow, output.bytes());
      output.download(begin, {sparse.get() + begin, sparse.get() + end});
    }
    verdict.join(compare(expectation, sparse.get()));
  }
  return verdict;
}

}  // namespace nb::measure
