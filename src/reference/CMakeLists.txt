narrowbit_component(reference attention.cpp linear.cpp quantize.cpp)
target_link_libraries(narrowbit_reference PUBLIC OpenMP::OpenMP_CXX)
