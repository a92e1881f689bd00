#include "backends/cuda/runtime/cards.hpp"

#include <algorithm>
#include <array>

#include "core/error.hpp"
#include "core/names.hpp"

namespace nb::gpu {
namespace {

constexpr int kOldestArchitecture = 80;
constexpr int kPtxArchitecture = 90;

struct Card {
  std::string_view label;
  std::string_view name;
  int architecture;
  int processors;
  int64_t shared_kib;
  int64_t cache_mib;
  int64_t memory_gib;
};

constexpr std::array<Card, 7> kCards{{
    {"a100", "NVIDIA A100-SXM4-80GB", 80, 108, 163, 40, 80},
    {"rtx3090", "NVIDIA GeForce RTX 3090", 86, 82, 99, 6, 24},
    {"rtx4090", "NVIDIA GeForce RTX 4090", 89, 128, 99, 72, 24},
    {"l40s", "NVIDIA L40S", 89, 142, 99, 96, 48},
    {"b200", "NVIDIA B200", 100, 148, 227, 126, 180},
    {"b300", "NVIDIA B300", 103, 148, 227, 126, 268},
    {"rtx5090", "NVIDIA GeForce RTX 5090", 120, 170, 99, 96, 32},
}};

}  // namespace

Refusal unloadable(const Code& code, int architecture, int driver) {
  if (architecture < kOldestArchitecture)
    return text("it is sm_{}, and narrowbit needs compute capability 8.0 or later", architecture);
  // Machine code also runs on the later cards of its generation.
  const auto runs = [&](int built) { return built / 10 == architecture / 10 && built <= architecture; };
  if (std::ranges::any_of(code.architectures, runs)) return {};
  std::string lack =
      text("this build has no machine code for sm_{} (see NARROWBIT_CUDA_ARCHITECTURES)", architecture);
  if (architecture < kPtxArchitecture) return lack;
  if (driver >= code.toolkit) return {};
  return text("{}, and its PTX needs a driver for CUDA {}.{} or later", lack, code.toolkit / 1000,
              code.toolkit % 1000 / 10);
}

Device described_card(std::string_view label) {
  const auto* card = std::ranges::find(kCards, label, &Card::label);
  if (card == kCards.end()) {
    std::string labels;
    for (const Card& known : kCards) append_item(labels, known.label);
    fail(NB_INVALID_VALUE, "the card is {}; expected one of {}", in_quotes(label), labels);
  }
  return {.kind = DeviceKind::cuda,
          .name = std::string(card->name),
          .architecture = card->architecture,
          .processors = card->processors,
          .shared_memory = card->shared_kib << 10,
          .cache_bytes = card->cache_mib << 20,
          .memory_bytes = card->memory_gib << 30};
}

Device as_older_card(const Device& real, std::string_view label) {
  const Device older = described_card(label);
  if (older.architecture > real.architecture || older.shared_memory > real.shared_memory) {
    fail(NB_INVALID_VALUE, "{} cannot run as {}, which is newer or has more shared memory", real.name,
         older.name);
  }
  Device device = real;
  device.name = text("{} as {}", real.name, older.name);
  device.architecture = older.architecture;
  device.shared_memory = older.shared_memory;
  return device;
}

}  // namespace nb::gpu
