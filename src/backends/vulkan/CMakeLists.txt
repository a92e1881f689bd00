# Compiles shaders/<source>.comp into the list of words that kernels/spirv.cpp includes as <name>.inc.
function(narrowbit_shader name source)
  set(output ${CMAKE_CURRENT_BINARY_DIR}/${name}.inc)
  set(input ${CMAKE_CURRENT_SOURCE_DIR}/shaders/${source}.comp)
  add_custom_command(OUTPUT ${output}
    COMMAND ${NARROWBIT_GLSLC} --target-env=vulkan1.2 -Werror -mfmt=num ${ARGN} -MD -MF ${output}.d ${input} -o ${output}
    DEPENDS ${input} DEPFILE ${output}.d VERBATIM)
  set(shaders ${shaders} ${output} PARENT_SCOPE)
endfunction()

narrowbit_shader(quantize quantize)
narrowbit_shader(linear_vector linear_vector)
narrowbit_shader(linear_vector_dot linear_vector -DINTEGER_DOT)
narrowbit_shader(linear_tiled linear_tiled)
narrowbit_shader(linear_tiled_dot linear_tiled -DINTEGER_DOT)
narrowbit_shader(linear_matrix_f16 linear_matrix -DOPERAND_F16)
narrowbit_shader(linear_matrix_bf16 linear_matrix -DOPERAND_BF16)
narrowbit_shader(linear_matrix_i8 linear_matrix -DOPERAND_I8)
narrowbit_shader(linear_reduce linear_reduce)
narrowbit_shader(attention_tiled attention_tiled)
narrowbit_shader(attention_matrix_f16 attention_matrix -DOPERAND_F16)
narrowbit_shader(attention_matrix_bf16 attention_matrix -DOPERAND_BF16)
narrowbit_shader(merge merge)

narrowbit_component(vulkan
  backend.cpp
  kernels/attention_matrix.cpp
  kernels/attention_plan.cpp
  kernels/attention_tiled.cpp
  kernels/linear_matrix.cpp
  kernels/linear_plan.cpp
  kernels/linear_tiled.cpp
  kernels/linear_vector.cpp
  kernels/merge.cpp
  kernels/merger.cpp
  kernels/quantize.cpp
  kernels/spirv.cpp
  runtime/adapter.cpp
  runtime/gpu.cpp
  runtime/runtime.cpp
  runtime/stream.cpp
  runtime/traits.cpp
  runtime/vma.cpp
  ${shaders})
target_include_directories(narrowbit_vulkan PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(narrowbit_vulkan PUBLIC ${CMAKE_DL_LIBS})
