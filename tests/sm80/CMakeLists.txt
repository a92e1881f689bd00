get_target_property(files narrowbit_cuda SOURCES)
if("backend.cpp" IN_LIST files)
  narrowbit_test(sm80 selection_test.cpp)
endif()
