# One test program per folder, linked to the library's internals.
set(INSTALL_GTEST OFF)
FetchContent_Declare(GTest GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.17.0
  GIT_SHALLOW ON SYSTEM FIND_PACKAGE_ARGS 1.12 CONFIG COMPONENTS gmock)
FetchContent_MakeAvailable(GTest)
include(GoogleTest)

get_property(components GLOBAL PROPERTY NARROWBIT_COMPONENTS)
add_library(narrowbit_internals STATIC)
target_link_libraries(narrowbit_internals PUBLIC ${components})

# Tests take longer to optimize than to run.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O0>)

function(narrowbit_test name)
  add_executable(${name}_test ${ARGN})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name}_test PRIVATE narrowbit_internals GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST)
endfunction()

file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(file IN LISTS folders)
  cmake_path(GET file PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
