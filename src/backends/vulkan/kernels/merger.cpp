#include "backends/vulkan/kernels/merger.hpp"

#include "backends/vulkan/kernels/shader.hpp"
#include "backends/vulkan/kernels/spirv.hpp"
#include "core/merge.hpp"

namespace nb::vulkan {
namespace {

static_assert(Merger::kTeam >= MergeArgs::kMaxParts, "each part's LSE is loaded by a thread of its own");

struct Parameters {
  uint32_t first_group, part_count, rows, heads, queries, dim;
  Element part_element, out_element;
  Address parts;
  Merger::Part joint;
};

}  // namespace

Merger::Merger(const Device& device) : pipeline_(compile(device, {spirv::kMerge, words(kRows * kTeam)})) {}

void Merger::record(Commands& commands, Memory table, std::span<const Part> parts, DType parts_dtype,
                    const TensorView& out, Address lse) const {
  const auto& [batch, heads, queries, dim] = out.sizes;
  Parameters call{.part_element = element_of(parts_dtype),
                  .out_element = element_of(out.dtype),
                  .parts = commands.address(table, parts.size_bytes()),
                  .joint = {heads_of(commands, out), lse}};
  call.part_count = parts.size();
  call.rows = batch * heads * queries;
  call.heads = heads;
  call.queries = queries;
  call.dim = dim;
  commands.write(table, std::as_bytes(parts));
  commands.dispatch(pipeline_, call, ceil_div(call.rows, kRows), 30.0 * parts.size() * out.elements());
}

}  // namespace nb::vulkan
