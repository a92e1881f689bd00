#include <algorithm>
#include <cmath>

#include "core/host.hpp"
#include "dispatch/backends.hpp"
#include "measure/fixture_transform.hpp"
#include "reference/reference.hpp"

namespace nb::measure {
namespace {

// Outputs are then near 1 at common K, where the epilogues bend, and far from f16's limits.
constexpr double kWeightDeviation = 1.0 / 32;
constexpr double kAddendDeviation = 0.5;
constexpr double kBranchShare = 0.5;  // of the size of the main product
constexpr double kDecodeEffort = 10;
constexpr double kCompareEffort = 200;

Distribution distribution_of(Data data) {
  if (data == Data::integers) return Distribution::integers;
  if (data == Data::positive) return Distribution::positive;
  return data == Data::any_code ? Distribution::any_code : Distribution::normal;
}

// As a quantizer's, they put the middle of a block's codes within a step or so of zero.
void fill_offsets(const Matrix& matrix, Distribution distribution) {
  const Array& scales = *matrix.scales;
  Random random(scales.bytes());
  for (int64_t row = 0; row < scales.rows(); ++row) {
    for (int64_t column = 0; column < scales.columns(); ++column) {
      const double steps = distribution == Distribution::integers
                               ? static_cast<double>(random() % 3) - 1
                               : std::uniform_real_distribution<>(-1, 1)(random);
      matrix.offsets->set(row, column, (steps - kInt4Bias) * scales.get(row, column));
    }
  }
}

void fill(const Matrix& matrix, Distribution distribution, double deviation, int stream) {
  if (const auto& format = matrix.shape.format) {
    matrix.data->fill(code_pool(*format, distribution, stream));
    if (format->has_tensor_scale()) {
      const double tensor_scale = distribution == Distribution::integers ? 1 : deviation / (37 + stream);
      matrix.tensor_scale->set(0, 0, tensor_scale);
      deviation /= tensor_scale;
    }
    matrix.scales->fill(scale_pool(*format, distribution, deviation, stream));
    if (format->has_offsets()) fill_offsets(matrix, distribution);
  } else {
    matrix.data->fill(float_pool(matrix.data->host().dtype, distribution, deviation, stream));
  }
}

void zero_columns(const Matrix& matrix, int64_t row, int64_t count) {
  const auto& format = matrix.shape.format;
  const int zero = format && format->code == CodeType::int4 ? kInt4Bias * 0x11 : 0;
  for (int64_t column = 0; column < (format ? format->row_bytes(count) : count); ++column) {
    matrix.data->set(row, column, zero);
  }
}

void plant_nan(const Matrix& matrix) {
  Array& array = matrix.scales != nullptr ? *matrix.scales : *matrix.data;
  array.set(array.rows() - 1, array.columns() / 2, array.host().dtype == DType::u8 ? kE8m0Nan : std::nan(""));
}

// Every third row gets a first block 2^40 times the rest, which meets zeros, and a last one of 2^-127.
void widen_scales(const Matrix& wide, const Matrix& other) {
  if (!wide.shape.format || wide.shape.format->scale != ScaleType::e8m0) return;
  Array& scales = *wide.scales;
  for (int64_t row = 0; row < scales.rows(); row += 3) {
    scales.set(row, 0, scales.get(row, 0) + 40);
    if (scales.columns() > 2) scales.set(row, scales.columns() - 1, 0);
  }
  const int64_t block = std::min<int64_t>(wide.shape.format->block_columns, other.shape.columns);
  for (int64_t row = 0; row < other.shape.rows; ++row) zero_columns(other, row, block);
}

void fill_operands(const Matrix& input, const Matrix& weight, Data data) {
  fill(input, distribution_of(data), 1, 0);
  fill(weight, distribution_of(data), kWeightDeviation, 1);
  if (input.data->bytes() == 0 || weight.data->bytes() == 0) return;
  if (data == Data::wide_scales && hadamard_of(weight.shape.format) == 0) widen_scales(weight, input);
  if (data == Data::nan) {
    zero_columns(input, 0, input.shape.columns);
    plant_nan(input);
    plant_nan(weight);
  }
}

Matrix pack(Tensors& tensors, const Matrix& plain, Layout layout) {
  const Packer& packer = *find_packer(layout);
  const auto [data, scales] = packer.shapes(*plain.shape.format, plain.shape.rows, plain.shape.columns);
  Matrix packed{plain.shape, &tensors.dense("packed weight", DType::u8, {data[0], data[1]}),
                &tensors.dense("packed scales", DType::u8, {scales[0], scales[1]})};
  if (plain.offsets != nullptr)
    packed.offsets = &tensors.dense("packed offsets", DType::u8, {scales[0], scales[1]});
  packed.tensor_scale = plain.tensor_scale;
  packed.shape.layout = layout;
  packer.pack(plain.view(kHost), packed.view(kHost), 0);
  return packed;
}

// What kernels add by expressing an operand in 8 bits, as a share of the product.
double rerounding_error(const LinearProblem& p, const Device& device) {
  const auto& input = p.input_format ? p.input_format : p.input.format;
  // On CUDA, four-bit groups meet an int8_row input as a row of INT8.
  const bool widened = device.kind == DeviceKind::cuda && input && input->id == FormatId::int8_row &&
                       p.weight.format && p.weight.format->code == CodeType::int4;
  const bool float_codes = input && (input->code == CodeType::e4m3 || input->code == CodeType::e2m1);
  const double down = p.branch.needs_low() ? (float_codes ? 3e-2 : 1.2e-2) : 0;
  return std::hypot(widened ? 2e-2 : 0, kBranchShare * down, p.branch.rank > 0 ? kBranchShare * 8e-3 : 0);
}

Tolerance tolerance_of(const Case<Linear>& test, const Device& device) {
  const LinearProblem& p = test.problem;
  const bool turned = hadamard_of(p.weight.format) != 0;
  if (test.data == Data::integers && !turned && p.epilogue == Epilogue::none && !p.residual &&
      !p.input_format && !p.gated && p.prologue.empty() && rerounding_error(p, device) == 0)
    return {};
  const bool weight_only = !p.input.format && !p.input_format && p.weight.format;
  double bound = 1.9e-3;
  if (test.data == Data::positive) bound = 3e-3;
  if (weight_only && (turned || !p.weight.is(FormatId::mxfp4))) bound = 3.5e-3;
  if (p.accumulate == Accumulate::fast && !weight_only) bound = 5e-3;
  if (!p.prologue.empty()) bound = std::max(bound, 4.5e-3);
  bound = std::hypot(bound, rerounding_error(p, device));
  // Both factors of a gated product have the error, and a sequence rounds both.
  return {bound_for(p.out, bound) * (p.gated ? 2 : 1)};
}

MatrixView fetched(const Matrix& matrix, std::span<const int64_t> rows) {
  for (const int64_t row : rows) matrix.data->fetch_rows(row, 1);
  return matrix.view(kHost);
}

// Some rows of a matrix, as floats.
class Gathered {
 public:
  Gathered(const MatrixView& matrix, std::span<const int64_t> rows)
      : rows_(std::ssize(rows)), columns_(matrix.columns), values_(rows_ * columns_) {
    std::vector<double> exact(columns_);
    for (int64_t index = 0; index < rows_; ++index) {
      read_row(matrix, rows[index], exact.data());
      std::ranges::copy(exact, values_.begin() + index * columns_);
    }
  }

  MatrixView view() {
    return {.rows = rows_,
            .columns = columns_,
            .data = TensorView::dense({values_.data()}, DType::f32, {rows_, columns_})};
  }

  // The root mean square of the products of these rows with each of `weight`'s, were signs random.
  std::vector<double> typical_products(const Gathered& weight) const {
    std::vector<double> squares(columns_);
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t column = 0; column < columns_; ++column) squares[column] += square(row, column);
    }
    std::vector<double> products(weight.rows_);
    for (int64_t row = 0; row < weight.rows_; ++row) {
      double sum = 0;
      for (int64_t column = 0; column < columns_; ++column)
        sum += squares[column] * weight.square(row, column);
      products[row] = std::sqrt(sum / rows_);
    }
    return products;
  }

 private:
  double square(int64_t row, int64_t column) const {
    const double value = values_[row * columns_ + column];
    return std::isnan(value) ? 0 : value * value;
  }

  int64_t rows_;
  int64_t columns_;
  std::vector<float> values_;
};

// A weight, with its bias.
struct Projection {
  Matrix plain;
  Matrix stored;
  Array* bias = nullptr;
};

// A branch's tensors.
class BranchArrays {
 public:
  BranchArrays(Tensors& tensors, const LinearProblem& p) : given_(p.branch.low.has_value()), columns_(p.n) {
    const auto& [rank, low, down, up] = p.branch;
    first_ = given_ ? tensors.matrix("low", p.m, rank, {*low, {}, Layout::plain, down.alignment})
                    : tensors.matrix("branch_down", rank, p.k, down);
    up_ = tensors.matrix("branch_up", p.n * (p.gated ? 2 : 1), rank, up);
    fill(first_, Distribution::normal, kWeightDeviation * (given_ ? std::sqrt(p.k) : 1), 3);
    fill(up_, Distribution::normal, kBranchShare / std::sqrt(rank), 2);
    tensors.input(first_);
    tensors.input(up_);
  }

  Branch view(int copy) const {
    if (given_) return {.up = up_.view(copy), .low = first_.view(copy).data};
    return {first_.view(copy), up_.view(copy)};
  }

  // The branch of a grid's crossings, valid until the next call.
  Branch sample(const Grid& grid) {
    std::vector<int64_t> ups = grid.columns;
    for (const int64_t column : grid.columns) {
      if (up_.shape.rows > columns_) ups.push_back(columns_ + column);
    }
    const std::vector<int64_t> firsts = given_ ? grid.rows : reference::all_rows(first_.shape.rows);
    const MatrixView first = sampled_first_.emplace(fetched(first_, firsts), firsts).view();
    const MatrixView up = sampled_up_.emplace(fetched(up_, ups), ups).view();
    return given_ ? Branch{.up = up, .low = first.data} : Branch{first, up};
  }

 private:
  bool given_;
  int64_t columns_;
  Matrix first_;  // `low` if it is given, else `down`
  Matrix up_;
  std::optional<Gathered> sampled_first_;
  std::optional<Gathered> sampled_up_;
};

struct Parts {
  Matrix input;
  std::optional<PrologueArrays> prologue;
  std::optional<BranchArrays> branch;
  Projection first;
  std::optional<Projection> up;
  Array* out = nullptr;
  Array* residual = nullptr;
};

// `plain` has been filled.
Projection project(Tensors& tensors, const Case<Linear>& test, const Matrix& plain, int bias_stream) {
  const LinearProblem& p = test.problem;
  Projection projection{plain,
                        p.weight.layout == Layout::plain ? plain : pack(tensors, plain, p.weight.layout)};
  tensors.input(projection.stored);
  if (p.bias) {
    projection.bias = &tensors.dense("bias", *p.bias, {p.n});
    projection.bias->fill(float_pool(*p.bias, distribution_of(test.data), kAddendDeviation, bias_stream));
    tensors.input(*projection.bias);
  }
  return projection;
}

// Some of a projection's rows.
class Sampled {
 public:
  Sampled(const Projection& projection, std::span<const int64_t> rows)
      : weight_(fetched(projection.plain, rows), rows) {
    if (projection.bias == nullptr) return;
    for (const int64_t row : rows) bias_.push_back(projection.bias->get(0, row));
  }

  MatrixView weight() { return weight_.view(); }
  std::optional<TensorView> bias() {
    if (bias_.empty()) return std::nullopt;
    return TensorView::dense({bias_.data()}, DType::f32, {std::ssize(bias_)});
  }

  std::vector<double> magnitudes(const Gathered& input) const {
    std::vector<double> typical = input.typical_products(weight_);
    for (double& magnitude : typical) magnitude = std::hypot(magnitude, bias_.empty() ? 0 : kAddendDeviation);
    return typical;
  }

 private:
  Gathered weight_;
  std::vector<float> bias_;
};

// Some rows of the input, as the product sees them.
Gathered host_input(Tensors& tensors, const LinearProblem& p, const Parts& parts,
                    std::span<const int64_t> rows) {
  const Matrix& input = parts.input;
  if (parts.prologue) {
    const auto [matrix, indices] = parts.prologue->stored_rows(tensors, rows);
    return {matrix, indices};
  }
  if (!p.input_format) return {fetched(input, rows), rows};
  const Format format = quantized_input(p);
  const MatrixView codes =
      tensors.matrix("quantized input", p.m, p.k, {format.data_dtype(), format}).view(kHost);
  quantize_rows(*input.data, {input.data->host(), codes, {}, default_scale_rule(format)}, rows);
  return {codes, rows};
}

// Runs the reference on the crossings of some rows of the input and some of the weight.
Expectation expect(Tensors& tensors, const Case<Linear>& test, const Parts& parts, double effort) {
  const LinearProblem& p = test.problem;
  const Grid grid = sample_grid(p.m, p.n, [&](double rows, double columns) {
    return (rows + columns) * p.k * kDecodeEffort + rows * columns * (p.k + kCompareEffort) <= effort;
  });
  Gathered input = host_input(tensors, p, parts, grid.rows);
  Sampled first(parts.first, grid.columns);
  const int64_t height = std::ssize(grid.rows);
  const int64_t width = std::ssize(grid.columns);
  LinearArgs sample{.input = input.view(),
                    .weight = first.weight(),
                    .out = TensorView::dense({}, DType::f32, {height, width}),
                    .bias = first.bias(),
                    .epilogue = p.epilogue};
  std::vector<double> magnitudes = first.magnitudes(input);
  std::optional<Sampled> up;
  if (parts.up) {
    up.emplace(*parts.up, grid.columns);
    sample.up = up->weight();
    sample.up_bias = up->bias();
    std::ranges::transform(magnitudes, up->magnitudes(input), magnitudes.begin(), std::multiplies<>());
  }
  std::optional<BranchArrays> branch = parts.branch;
  if (branch) sample.branch = branch->sample(grid);
  std::vector<float> residual;
  if (parts.residual != nullptr) {
    for (const int64_t row : grid.rows) {
      parts.residual->fetch_rows(row, 1);
      for (const int64_t column : grid.columns) residual.push_back(parts.residual->get(row, column));
    }
    sample.residual = TensorView::dense({residual.data()}, DType::f32, {height, width});
  }

  const std::vector<double> values = reference::linear(sample, reference::all_rows(height));
  Expectation expectation{.output = parts.out,
                          .tolerance = tolerance_of(test, tensors.device()),
                          .nan_free = test.data != Data::nan};
  expectation.elements.reserve(values.size());
  for (int64_t row = 0; row < height; ++row) {
    const int64_t start = parts.out->row_offset(grid.rows[row]);
    for (int64_t column = 0; column < width; ++column) {
      expectation.elements.push_back(
          {start + grid.columns[column] * size_of(p.out), values[row * width + column], magnitudes[column]});
    }
  }
  return expectation;
}

}  // namespace

Matrix make_weight(Tensors& tensors, const Matrix& plain, Layout layout, double deviation, int stream) {
  fill(plain, Distribution::normal, deviation, stream);
  const Matrix stored = layout == Layout::plain ? plain : pack(tensors, plain, layout);
  tensors.input(stored);
  return stored;
}

Fixture<Linear> make_fixture(Tensors& tensors, const Case<Linear>& test) {
  const LinearProblem& p = test.problem;
  Parts parts{.input = tensors.matrix("input", p.m, p.k, p.input)};
  const Matrix weight = tensors.matrix("weight", p.n, p.k, p.weight);
  parts.out = &tensors.strided("out", p.out, {p.m, p.n}, p.out_alignment);
  fill_operands(parts.input, weight, test.data);
  tensors.input(parts.input);
  if (!p.prologue.empty()) {
    const auto format = p.input_format ? std::optional(quantized_input(p)) : std::nullopt;
    parts.prologue.emplace(tensors,
                           TransformProblem{p.m, p.k, p.input.dtype, format, p.prologue, p.input.alignment},
                           *parts.input.data);
  }
  if (p.branch.rank > 0) parts.branch.emplace(tensors, p);
  parts.first = project(tensors, test, weight, 2);
  if (p.gated) {
    const Matrix up = tensors.matrix("up", p.n, p.k, p.weight);
    fill(up, distribution_of(test.data), kWeightDeviation, 2);
    parts.up = project(tensors, test, up, 3);
  }
  const bool in_place = p.residual && test.strides == Strides::in_place;
  if (p.residual) {
    parts.residual = &tensors.strided("residual", p.out, {p.m, p.n}, p.out_alignment);
    parts.residual->fill(float_pool(p.out, Distribution::normal, kAddendDeviation, 2));
    tensors.input(*parts.residual);
  }
  tensors.output(*parts.out, in_place ? parts.residual : nullptr);

  const auto args = [=](int copy) {
    LinearArgs call{parts.input.view(copy),
                    parts.first.stored.view(copy),
                    view_of(*parts.out, copy),
                    view_of(parts.first.bias, copy),
                    view_of(in_place ? parts.out : parts.residual, copy),
                    p.input_format,
                    p.epilogue,
                    p.accumulate};
    if (parts.up) {
      call.up = parts.up->stored.view(copy);
      call.up_bias = view_of(parts.up->bias, copy);
    }
    if (parts.prologue) call.prologue = parts.prologue->view(copy);
    if (parts.branch) call.branch = parts.branch->view(copy);
    return call;
  };
  return {args, [=, &tensors](double effort) { return std::vector{expect(tensors, test, parts, effort)}; }};
}

}  // namespace nb::measure
