if(TARGET CUDA::cudart_static AND "cuda" IN_LIST NARROWBIT_BACKENDS)
  narrowbit_test(cuda_linear groups_test.cpp schedule_test.cpp selection_test.cpp swapped_test.cpp)
endif()
