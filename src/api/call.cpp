#include "api/call.hpp"

#include "api/overlap.hpp"
#include "api/staging.hpp"
#include "core/error.hpp"
#include "dispatch/backends.hpp"
#include "dispatch/dispatcher.hpp"

namespace nb::api {
namespace {

void fill_info(nb_call_info& info, std::array<std::string, 5> texts) {
  thread_local std::array<std::string, 5> kept;
  kept = std::move(texts);
  info = {kept[0].c_str(), kept[1].c_str(), kept[2].c_str(), kept[3].c_str(), kept[4].c_str()};
}

// The part of the caller's workspace that a call uses.
TensorView lent_workspace(std::string_view op, const nb_context& context, int64_t bytes) {
  if (bytes == 0) return TensorView::dense({}, DType::u8, {0});
  const size_t lent = context.workspace ? context.workspace_bytes : 0;
  if (lent < static_cast<size_t>(bytes)) {
    fail(NB_INVALID_VALUE, "{0}: workspace has {1} bytes; expected {2}, as nb_{0}_workspace gives", op, lent,
         bytes);
  }
  if (reinterpret_cast<uintptr_t>(context.workspace) % Workspace::kAlignment != 0) {
    fail(NB_INVALID_VALUE, "{}: workspace is at {}; expected a multiple of {}", op, context.workspace,
         Workspace::kAlignment);
  }
  return TensorView::dense({context.workspace}, DType::u8, {bytes});
}

template <class Op>
void expect_memory(typename Op::Args& args, const Descriptors& descriptors, const TensorView& workspace) {
  expect_sound_memory(Op::kName, descriptors, [&](const auto& use) {
    for_each_tensor(args, use);
    use("workspace", workspace, Access::write);
  });
}

template <class Op>
std::shared_ptr<const Prepared<Op>> prepare(const typename Op::Problem& problem, const Target& target,
                                            const nb_context& context) {
  auto prepared = dispatcher().prepare<Op>(problem, *target.device, target.named);
  if (context.info) {
    const auto& [candidate, source] = prepared->choice;
    fill_info(*context.info, {to_text(problem), std::string(candidate.backend->name), candidate.name(),
                              candidate.config.name, source});
  }
  return prepared;
}

// Runs a Vulkan call that has CPU tensors, with a workspace of its own. False if it has none.
template <class Op>
bool call_staged(typename Op::Args& args, const Descriptors& descriptors, const Target& target,
                 const nb_context& context, size_t* query) {
  typename Op::Args staged = args;
  Staging staging;
  for_each_tensor(staged, [&](std::string_view /*name*/, TensorView& view, Access access) {
    if (view.extent_bytes() > 0 && !descriptors.in_vulkan_buffer(view)) staging.add(view, access);
  });
  if (staging.empty()) return false;
  const auto prepared = prepare<Op>(describe(staged), target, context);
  if (query) return true;

  expect_memory<Op>(args, descriptors, lent_workspace(Op::kName, context, 0));
  Runtime& runtime = *target.backend->runtime;
  // A stream that cannot be waited for must refuse before anything is recorded.
  runtime.wait(*target.device, context.stream);
  staging.upload(runtime, *target.device);
  const int64_t bytes = prepared->plan->workspace_bytes(staged);
  const Buffer workspace = bytes > 0 ? runtime.allocate(*target.device, bytes) : nullptr;
  prepared->plan->launch(staged, {context.stream, {workspace.get()}});
  runtime.wait(*target.device, context.stream);
  staging.download(runtime, *target.device);
  return true;
}

}  // namespace

Target find_target(std::string_view op, const Descriptors& descriptors, const nb_context& context) {
  const ForkDelay delay;  // the first call builds the back ends and finds their devices
  const DeviceKind kind = descriptors.device_kind();
  const Backend* named = context.backend ? &find_backend(context.backend) : nullptr;
  const Backend& backend = named ? *named : own_backend(kind);
  const bool copies = kind == DeviceKind::cpu && backend.device_kind == DeviceKind::vulkan;
  if (backend.device_kind != kind && !copies) {
    fail(NB_UNSUPPORTED, "{}: backend is {}, which takes {} tensors, but these are {} tensors", op,
         backend.name, name(backend.device_kind), name(kind));
  }
  return {named, &backend, &find_device(backend, descriptors.device_index())};
}

template <class Op>
void call(typename Op::Args& args, Descriptors& descriptors, const nb_context& context, size_t* query) {
  const typename Op::Problem problem = describe(args);
  const Target target = find_target(Op::kName, descriptors, context);
  if (query) *query = 0;
  if (!has_output(args)) {
    if (context.info)
      fill_info(*context.info,
                {to_text(problem), std::string(target.backend->name), "none", "", "nothing to write"});
    return;
  }
  if (target.device->kind == DeviceKind::vulkan) {
    if (call_staged<Op>(args, descriptors, target, context, query)) return;
    descriptors.note_vulkan_buffer(context.workspace);
  }
  const auto prepared = prepare<Op>(problem, target, context);
  const int64_t bytes = prepared->plan->workspace_bytes(args);
  if (query) {
    *query = bytes;
    return;
  }
  const TensorView workspace = lent_workspace(Op::kName, context, bytes);
  expect_memory<Op>(args, descriptors, workspace);
  prepared->plan->launch(args, {context.stream, workspace.memory, context.threads});
}

// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a type
#define NB_INSTANTIATE(Op) template void call<Op>(Op::Args&, Descriptors&, const nb_context&, size_t*);
NB_FOR_EACH_OP(NB_INSTANTIATE)

}  // namespace nb::api
