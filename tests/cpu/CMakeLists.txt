if("cpu" IN_LIST NARROWBIT_BACKENDS)
  narrowbit_test(cpu attention_test.cpp backend_test.cpp linear_test.cpp quantize_test.cpp)
endif()
