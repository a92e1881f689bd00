// The rule behind the `auto` recipe.
#pragma once

#include "core/backend.hpp"

namespace nb {

// `int8` for long, unmasked attention on a GPU, if a kernel of `backend` takes it; else `exact`.
Recipe automatic_recipe(AttentionProblem problem, const Device& device, const Backend& backend);

}  // namespace nb
