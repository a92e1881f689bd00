narrowbit_component(core
  append.cpp attention.cpp error.cpp expect.cpp experts.cpp fork.cpp format.cpp host.cpp linear.cpp merge.cpp names.cpp
  problem.cpp projection.cpp prologue.cpp quantize.cpp rotate.cpp takes.cpp tensor.cpp text.cpp threads.cpp transform.cpp turn.cpp)
target_link_libraries(narrowbit_core PUBLIC OpenMP::OpenMP_CXX)
