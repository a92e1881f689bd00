narrowbit_component(cpu
  attention.cpp attention_grouping.cpp attention_query.cpp attention_recipe.cpp attention_sparse.cpp backend.cpp experts.cpp
  linear.cpp linear_input.cpp merge.cpp panels.cpp quantize.cpp rotate.cpp runtime.cpp transform.cpp)
# GCC leaves these files' plain loops scalar at -O2.
set_source_files_properties(attention_grouping.cpp attention_sparse.cpp experts.cpp quantize.cpp rotate.cpp transform.cpp
  PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
set_property(SOURCE attention.cpp attention_sparse.cpp APPEND PROPERTY COMPILE_OPTIONS -fopenmp-simd)

# Compiles vector/ for one instruction set. No -m flag is passed: Highway enables the instructions
# for vector/'s own functions only, so none reaches an inline function that other files share.
function(narrowbit_instruction_set name)
  narrowbit_component(cpu_${name} vector/attention.cpp vector/product.cpp vector/rows.cpp)
  target_compile_definitions(narrowbit_cpu_${name} PRIVATE NB_ISA=${name} HWY_COMPILE_ONLY_STATIC ${ARGN})
  # Highway's assertions, which these builds turn on, would otherwise need its library.
  if(NARROWBIT_SANITIZE OR NOT CMAKE_BUILD_TYPE STREQUAL Release)
    target_compile_definitions(narrowbit_cpu_${name} PRIVATE HWY_HEADER_ONLY)
  endif()
endfunction()

narrowbit_instruction_set(portable HWY_BROKEN_EMU128=0)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  narrowbit_instruction_set(avx2 HWY_BASELINE_TARGETS=HWY_AVX2)
  narrowbit_instruction_set(avx512_vnni HWY_BASELINE_TARGETS=HWY_AVX3 NB_ISA_VNNI)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  narrowbit_instruction_set(neon_dot NB_ISA_SDOT)
endif()
