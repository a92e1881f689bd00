// The tensors of one case, and the results that the reference expects of them.
#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "measure/case.hpp"
#include "measure/comparison.hpp"

namespace nb::measure {

// What a run left in the outputs' allocations.
using Snapshot = std::vector<std::vector<std::byte>>;

// A float or quantized matrix's arrays.
struct Matrix {
  MatrixView shape;
  Array* data = nullptr;
  Array* scales = nullptr;
  Array* offsets = nullptr;
  Array* tensor_scale = nullptr;

  // Those that it has, in the order of `for_each_part`.
  std::vector<Array*> parts() const;
  MatrixView view(int copy) const;
};

// As a copy's number, selects the host's tensors.
inline constexpr int kHost = -1;

TensorView view_of(const Array& array, int copy);
std::optional<TensorView> view_of(const Array* array, int copy);

class Tensors {
 public:
  Tensors(const Site& site, Backing backing, Strides strides)
      : site_(site), backing_(backing), strides_(strides) {}

  // Rows have the case's strides, and exactly this alignment if it is under 16.
  Array& strided(std::string name, DType dtype, std::initializer_list<int64_t> sizes, int alignment);
  // Contiguous, and wholly on the host even where the others are tiled.
  Array& dense(std::string name, DType dtype, std::initializer_list<int64_t> sizes);
  // Plain. One that is to be packed lies wholly on the host.
  Matrix matrix(const std::string& name, int64_t rows, int64_t columns, const Operand& operand);

  // Arrays that are named here go to the device. An output starts as poison, or as `initial`.
  void input(Array& array) { inputs_.push_back(&array); }
  void input(const Matrix& matrix);
  void output(Array& array, const Array* initial = nullptr);
  void output(const Matrix& matrix);

  int64_t bytes() const;
  void upload(int copies);
  void reset_outputs();

  Snapshot snapshot() const;
  Verdict judge(const std::vector<Expectation>& expectations, const Snapshot& snapshot) const;

  const Device& device() const { return site_.device; }
  bool tiled() const { return backing_ == Backing::tiled; }

 private:
  struct Output {
    Array* array;
    const Array* initial;
  };

  const Site& site_;
  Backing backing_;
  Strides strides_;
  std::deque<Array> arrays_;
  std::vector<Array*> inputs_;
  std::vector<Output> outputs_;
};

// Judges copy 0 of the outputs, and downloads little but the expected elements.
Verdict spot_check(const std::vector<Expectation>& expectations);

template <class Op>
struct Fixture {
  std::function<typename Op::Args(int copy)> args;
  // Spends about `effort` multiplications. Tiled tensors must have been uploaded.
  std::function<std::vector<Expectation>(double effort)> expect;
};

// Adds a case's tensors to `tensors`, which must outlive the result.
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a type
#define NB_DECLARE(Op) Fixture<Op> make_fixture(Tensors& tensors, const Case<Op>& test);
NB_FOR_EACH_OP(NB_DECLARE)
#undef NB_DECLARE

// Fills `plain` with normal values, and makes it an input in `layout`. Returns it as the device has it.
Matrix make_weight(Tensors& tensors, const Matrix& plain, Layout layout, double deviation, int stream);

// Runs the reference's quantizer on the host, for the blocks that hold `rows` of `input`, which ascend.
void quantize_rows(Array& input, const QuantizeArgs& args, std::span<const int64_t> rows);

}  // namespace nb::measure
