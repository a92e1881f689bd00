# A project of its own: cmake -S examples/native -B build/examples -DCMAKE_PREFIX_PATH=<where narrowbit is>
cmake_minimum_required(VERSION 3.20)
project(narrowbit_examples LANGUAGES C CXX)
set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 20)

if(NOT TARGET narrowbit::narrowbit)
  find_package(narrowbit 0.1 REQUIRED)
endif()

add_executable(cpu_linear cpu_linear.c)
target_link_libraries(cpu_linear PRIVATE narrowbit::narrowbit)

add_executable(vulkan_linear vulkan_linear.cpp)
target_link_libraries(vulkan_linear PRIVATE narrowbit::narrowbit)

find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  add_executable(cuda_attention cuda_attention.cpp)
  target_link_libraries(cuda_attention PRIVATE narrowbit::narrowbit CUDA::cudart_static)
endif()
