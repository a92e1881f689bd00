narrowbit_component(api
  call.cpp descriptors.cpp guard.cpp library.cpp matrices.cpp operations.cpp overlap.cpp staging.cpp
  tools.cpp vulkan.cpp)
target_compile_definitions(narrowbit_api PRIVATE NARROWBIT_VERSION="${PROJECT_VERSION}")
