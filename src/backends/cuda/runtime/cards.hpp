// Which cards this build's code runs on, and descriptions of common cards.
#pragma once

#include <span>
#include <string_view>

#include "core/device.hpp"
#include "core/takes.hpp"

namespace nb::gpu {

// What a build holds: machine code for some architectures, and Hopper's PTX for any later one.
struct Code {
  std::span<const int> architectures;
  int toolkit = 0;  // as CUDA counts versions: 13010 is 13.1
};

// Why a card can load none of `code` under a driver of this version.
Refusal unloadable(const Code& code, int architecture, int driver);

// "a100", "rtx3090", "rtx4090", "l40s", "b200", "b300" or "rtx5090". Throws on any other label.
Device described_card(std::string_view label);

// `real` with a described card's architecture and shared memory, under a name that no tuning table shares
// with either. Throws unless it has all that the other has.
Device as_older_card(const Device& real, std::string_view label);

}  // namespace nb::gpu
