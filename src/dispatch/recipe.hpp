// The rule behind the `auto` recipe.
#pragma once

#include "core/backend.hpp"

namespace nb {

// An `exact` problem as `auto` runs it: in audited `int8` if it is on a GPU, has many queries that each see
// many keys, and a kernel of `backend` takes that. Otherwise unchanged.
AttentionProblem with_auto_recipe(const AttentionProblem& problem, const Device& device,
                                  const Backend& backend);

}  // namespace nb
