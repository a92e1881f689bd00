// Masks that only pad, which hide the same keys from every head and query, run as fast as no mask.
//
// Whether a mask is one is known on the device alone, so a first pass writes a tile::Padding for each batch
// entry. The keys outside the span that it keeps are never read. Where no key's position matters, the holes
// inside that span are closed too: whole blocks of the longest run of keys are read in place, and the other
// keys from a gathered copy that comes before them. A mask with a row for each query pads if each of its rows
// equals one of them, or hides every key.
#pragma once

#include "backends/cuda/runtime/launch.hpp"
#include "backends/cuda/tile/attention_schedule.hpp"

namespace nb::gpu::sm90 {

inline TensorView take_dense(Workspace& workspace, DType dtype, std::initializer_list<int64_t> sizes) {
  TensorView view = TensorView::dense({}, dtype, sizes);
  view.memory = workspace.take(view.extent_bytes());
  return view;
}

// For a tensor of heads.
inline TensorView take_like(Workspace& workspace, const TensorView& view) {
  return take_dense(workspace, view.dtype, {view.sizes[0], view.sizes[1], view.sizes[2], view.sizes[3]});
}

// Whether a problem's mask is worth reading to find that out.
bool may_only_pad(const AttentionProblem& problem);

// Those passes' memory, all empty for a call whose mask cannot only pad.
struct Padded {
  tile::Padding* paddings = nullptr;
  int* order = nullptr;  // if holes are closed: [batch, keys], where each gathered key came from
  TensorView keys;
  TensorView values;
  bool* blind = nullptr;  // if the mask has rows: [batch, queries], those that hide every key

  static Padded lay_out(const AttentionArgs& args, Workspace& workspace);

  // Both come before the main loop, whose blocks have `block_keys` keys. The second may run `beside` a launch
  // between them, if that one starts only once the first has ended.
  //
  // With `blind`, the launches after the first may start without waiting, as long as each waits before it
  // ends. All is final by then but `blind` and `holes`. Their warps may disagree on `holes` as it is set, and
  // what they write is then not used.
  void prepare(const AttentionArgs& args, const Queue& queue, int block_keys) const;
  void gather(const AttentionArgs& args, const Queue& queue, bool beside) const;
  // Right after the launch that applies the mask if it has holes.
  void clear_blind_rows(const AttentionArgs& args, const Queue& queue) const;
};

}  // namespace nb::gpu::sm90
