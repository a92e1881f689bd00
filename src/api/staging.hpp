// Device copies of the CPU tensors in a call that runs elsewhere.
#pragma once

#include <vector>

#include "api/uses.hpp"
#include "core/runtime.hpp"

namespace nb::api {

// Copies between host views of one shape and type.
void copy_elements(const TensorView& to, const TensorView& from);

class Staging {
 public:
  // Gives `view` the strides of its copy: dense, but still broadcasting. `upload` gives it memory.
  void add(TensorView& view, Access access);
  bool empty() const { return copies_.empty(); }

  void upload(Runtime& runtime, const Device& device);
  void download(Runtime& runtime, const Device& device) const;

 private:
  struct Copy {
    TensorView host;  // with its broadcast axes cut to length 1
    TensorView* staged;
    Access access;
    Buffer buffer;
  };

  std::vector<Copy> copies_;
};

}  // namespace nb::api
