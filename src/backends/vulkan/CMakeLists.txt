# Compiles shaders/<source>.comp, with and without 64-bit integers, into kernels/spirv.hpp's `name`.
function(narrowbit_shader name source)
  set(input ${CMAKE_CURRENT_SOURCE_DIR}/shaders/${source}.comp)
  foreach(integers INT32 INT64)
    set(output ${CMAKE_CURRENT_BINARY_DIR}/${name}.${integers}.inc)
    add_custom_command(OUTPUT ${output}
      COMMAND ${NARROWBIT_GLSLC} --target-env=vulkan1.2 -Werror -mfmt=c -D${integers} ${ARGN}
        -MD -MF ${output}.d ${input} -o ${output}
      DEPENDS ${input} DEPFILE ${output}.d VERBATIM)
    list(APPEND shaders ${output})
    string(APPEND definitions "constexpr uint32_t ${name}${integers}[] =\n#include \"${output}\"\n;\n")
  endforeach()
  set(shaders ${shaders} PARENT_SCOPE)
  set(definitions "${definitions}constinit const SpirV ${name}{${name}INT32, ${name}INT64};\n" PARENT_SCOPE)
endfunction()

narrowbit_shader(kQuantize quantize)
narrowbit_shader(kTransform transform)
narrowbit_shader(kTurn turn)
narrowbit_shader(kLinearVector linear_vector)
narrowbit_shader(kLinearVectorDot linear_vector -DINTEGER_DOT)
narrowbit_shader(kLinearTiled linear_tiled)
narrowbit_shader(kLinearTiledDot linear_tiled -DINTEGER_DOT)
narrowbit_shader(kLinearMatrixF16 linear_matrix -DOPERAND_F16)
narrowbit_shader(kLinearMatrixBf16 linear_matrix -DOPERAND_BF16)
narrowbit_shader(kLinearMatrixI8 linear_matrix -DOPERAND_I8)
narrowbit_shader(kLinearReduce linear_reduce)
narrowbit_shader(kAttentionTexts attention_texts)
narrowbit_shader(kAttentionTiled attention_tiled)
narrowbit_shader(kAttentionMatrixF16 attention_matrix -DOPERAND_F16)
narrowbit_shader(kAttentionMatrixBf16 attention_matrix -DOPERAND_BF16)
narrowbit_shader(kMerge merge)
narrowbit_shader(kExperts experts)
file(CONFIGURE OUTPUT spirv.cpp CONTENT
  "#include \"backends/vulkan/kernels/spirv.hpp\"\nnamespace nb::vulkan::spirv {\n${definitions}}\n")

narrowbit_component(vulkan
  backend.cpp
  kernels/attention_matrix.cpp
  kernels/attention_plan.cpp
  kernels/attention_tiled.cpp
  kernels/experts.cpp
  kernels/linear_matrix.cpp
  kernels/linear_plan.cpp
  kernels/linear_tiled.cpp
  kernels/linear_vector.cpp
  kernels/merge.cpp
  kernels/merger.cpp
  kernels/quantize.cpp
  kernels/transform.cpp
  kernels/turn.cpp
  runtime/adapter.cpp
  runtime/gates.cpp
  runtime/gpu.cpp
  runtime/runtime.cpp
  runtime/stream.cpp
  runtime/traits.cpp
  runtime/vma.cpp
  ${CMAKE_CURRENT_BINARY_DIR}/spirv.cpp
  ${shaders})
target_link_libraries(narrowbit_vulkan PUBLIC ${CMAKE_DL_LIBS})
