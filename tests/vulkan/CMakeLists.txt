# The tests use Vulkan's headers, which only a build with the back end has.
if(NOT "vulkan" IN_LIST NARROWBIT_BACKENDS OR NOT NARROWBIT_GLSLC)
  return()
endif()

add_executable(vulkan_test attention_test.cpp gates_test.cpp linear_test.cpp runtime_test.cpp selection_test.cpp)
target_include_directories(vulkan_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(vulkan_test PRIVATE narrowbit_internals GTest::gmock GTest::gtest_main)
add_test(NAME Vulkan.WithoutADevice COMMAND vulkan_test --gtest_filter=Deviceless*)

# Runs a command under the validation layers, with lavapipe's subgroups at this size. lavapipe takes
# seconds to compile a pipeline, so tests share a process, and each size keeps a cache of its own.
function(vulkan_device_test name subgroup_size)
  math(EXPR width "32 * ${subgroup_size}")
  set(test Vulkan.${name}.Subgroups${subgroup_size})
  add_test(NAME ${test} COMMAND ${ARGN})
  set(environment VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation LP_NATIVE_VECTOR_WIDTH=${width}
    MESA_SHADER_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache${width})
  set_tests_properties(${test} PROPERTIES ENVIRONMENT "${environment}"
    FAIL_REGULAR_EXPRESSION "Validation (Error|Warning)"
    SKIP_REGULAR_EXPRESSION "no Vulkan loader;no working Vulkan driver;none of [0-9]+ Vulkan devices")
endfunction()

vulkan_device_test(All 8 vulkan_test --gtest_filter=-Deviceless*)
foreach(size 4 16)
  vulkan_device_test(Sums ${size} vulkan_test --gtest_filter=*EachColumn*:*OffsetKeys*:*TheEnvironment*)
endforeach()

# Size 4 checks every configuration but those with matrices, which lavapipe has working only at size 8. It is slow to
# compile shaders for the wider sizes, so there each kernel takes a few configurations.
set(few --config teams --config 1x4-t128 --config 4x3-texture --config 16x32)
vulkan_device_test(Check 4 narrowbit_cli check --backend vulkan --quick)
vulkan_device_test(Check 16 narrowbit_cli check --backend vulkan --quick ${few})
vulkan_device_test(Check 8 narrowbit_cli check --backend vulkan --quick ${few}
  --config 8x32x64-g1x4 --config 32x64x32-g1x4-split --config 16x32-g2 --config 64x64-g8)
