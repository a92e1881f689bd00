// What every C entry point shares: no exception leaves it, and structs are read by their size.
#pragma once

#include <narrowbit/narrowbit.h>

#include <algorithm>
#include <cstring>

#include "core/expect.hpp"

namespace nb::api {

// Inside a catch block: keeps the exception's message for nb_error_message, and gives its status.
nb_status record_failure() noexcept;

template <class Body>
nb_status guard(const Body& body) noexcept {
  try {
    body();
    return NB_OK;
  } catch (...) {
    return record_failure();
  }
}

[[noreturn]] void fail_null(const Label& label);

template <class T>
T& required(const Label& label, T* pointer) {
  if (!pointer) fail_null(label);
  return *pointer;
}

// Throws if `size` is absurd, or if the struct sets a field past the `known` bytes.
void expect_struct_size(const Label& label, const void* given, size_t size, size_t known);

// A caller's struct, which an older or newer header may have declared. Missing fields are zero.
template <class Struct>
Struct read_struct(const Label& label, const Struct* given) {
  size_t size = 0;
  std::memcpy(&size, &required(label, given), sizeof size);
  if (size == sizeof(Struct)) return *given;
  expect_struct_size(label, given, size, sizeof(Struct));
  Struct copy{};
  std::memcpy(&copy, given, std::min(size, sizeof copy));
  return copy;
}

// All defaults for NULL.
nb_context read_context(std::string_view op, const nb_context* context);

}  // namespace nb::api
