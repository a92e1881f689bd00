if("cpu" IN_LIST NARROWBIT_BACKENDS)
  narrowbit_test(api attention_test.cpp fused_test.cpp fuzz_test.cpp linear_test.cpp)
  narrowbit_test(allocation allocation_test.cpp)
endif()
