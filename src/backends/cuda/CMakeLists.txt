narrowbit_component(cuda backend.cpp
  runtime/cards.cpp runtime/in_flight.cpp runtime/launch.cpp runtime/rates.cpp runtime/runtime.cpp runtime/status.cpp runtime/tensor_map.cpp)
target_sources(narrowbit_cuda PRIVATE sm90/linear/codes.cpp sm90/linear/kernels.cpp sm90/linear/product.cpp
  sm90/linear/swapped_kernel.cpp sm90/linear/swapped_tiling.cpp sm90/linear/tiling.cpp)
target_sources(narrowbit_cuda PRIVATE sm90/linear/nibbles_kernel.cpp)
target_link_libraries(narrowbit_cuda PUBLIC CUDA::cudart_static)

# ptxas only warns about spills and about serialised wgmma, and either can halve a kernel's speed. Only
# a strict build fails on them, since another nvcc may allocate registers differently, and not with code for
# Blackwell, where a few kernels spill some bytes.
set(spills_fail ${NARROWBIT_STRICT})
if(NARROWBIT_CUDA_ARCHITECTURES MATCHES "1[0-9][0-9]")
  set(spills_fail OFF)
endif()
target_compile_options(narrowbit_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:
  --expt-relaxed-constexpr --compress-mode=size -Xptxas=--warn-on-spills$<$<BOOL:${spills_fail}>:$<COMMA>--warning-as-error>>)

function(narrowbit_kernels architectures)
  target_sources(narrowbit_cuda PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS "${architectures}")
endfunction()
set(hopper -gencode=arch=compute_90a,code=sm_90a)
list(JOIN NARROWBIT_CUDA_ARCHITECTURES , listed)
set_source_files_properties(runtime/runtime.cpp PROPERTIES COMPILE_DEFINITIONS "NB_ARCHITECTURES=90,${listed}")

narrowbit_kernels("${narrowbit_any_card}"
  experts/passes.cu
  linear/int8_rows.cu
  linear/widen.cu
  attention/views.cu
  runtime/copy.cu
  sm80/attention_int8.cu
  sm80/attention_loop.cu
  sm80/attention_mask.cu
  sm80/large_loop.cu
  sm80/linear.cu
  sm80/linear_groups.cu
  sm80/linear_stream.cu
  sm80/linear_thin.cu
  sm80/linear_widening.cu
  sm80/merge.cu
  sm80/quantize_weights.cu
  sm80/rotate.cu
  sm80/turn.cu
)
target_sources(narrowbit_cuda PRIVATE experts/kernels.cpp sm80/attention.cpp sm80/large.cpp sm80/linear_tiling.cpp)

# These use FP8 instructions where a card has them.
narrowbit_kernels("${narrowbit_any_card};${narrowbit_fp8_card}"
  sm80/attention_stream.cu
  sm80/linear_bytes.cu
  sm80/quantize.cu
  sm80/transform.cu
)

narrowbit_kernels("${hopper}"
  sm90/attention_8bit.cu
  sm90/attention_deal.cu
  sm90/attention_exact.cu
  sm90/attention_padding.cu
  sm90/sparse/choice.cu sm90/sparse/copies.cu sm90/sparse/grouping.cu sm90/sparse/layout.cu
  sm90/sparse/stand_in.cu
  sm90/linear/gemm_branch.cu sm90/linear/nibbles.cu sm90/linear/swapped_int8.cu
  sm90/linear/deferred.cu sm90/linear/finish.cu sm90/linear/fold.cu sm90/linear/gemm_8bit.cu
  sm90/linear/gemm_16bit.cu sm90/linear/gemm_mx.cu sm90/linear/swapped_mma.cu
  sm90/linear/swapped_wgmma.cu sm90/linear/widen.cu
)
