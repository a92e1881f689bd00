# The installed package, as a separate project sees it.
set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)
set(examples ${CMAKE_CURRENT_BINARY_DIR}/examples)

add_test(NAME Package.ExportsOnlyTheCInterface COMMAND ${CMAKE_COMMAND}
  -DNM=${CMAKE_NM} -DLIBRARY=$<TARGET_FILE:narrowbit> -P ${CMAKE_CURRENT_SOURCE_DIR}/check_exports.cmake)

if(NARROWBIT_SANITIZE)
  return()  # a program built without the sanitizer cannot load this library
endif()

# Never built from here: this gives the linter the examples' commands.
add_subdirectory(${PROJECT_SOURCE_DIR}/examples/native in_tree EXCLUDE_FROM_ALL)

add_test(NAME Package.Installs
  COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix} --component library)
add_test(NAME Package.BuildsTheExamples COMMAND ${CMAKE_CTEST_COMMAND}
  --build-and-test ${PROJECT_SOURCE_DIR}/examples/native ${examples} --build-generator ${CMAKE_GENERATOR}
  --build-options -DCMAKE_PREFIX_PATH=${prefix})
set_tests_properties(Package.Installs PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(Package.BuildsTheExamples PROPERTIES FIXTURES_REQUIRED installed FIXTURES_SETUP examples)

# Runs an example if its back end is built. It is skipped if its output matches `no_device`.
function(example_test backend program result no_device)
  get_target_property(sources narrowbit_${backend} SOURCES)
  if("backend.cpp" IN_LIST sources)
    add_test(NAME Example.${program} COMMAND ${examples}/${program})
    set_tests_properties(Example.${program} PROPERTIES FIXTURES_REQUIRED examples
      PASS_REGULAR_EXPRESSION "${backend} [^ ]+: y = ${result}\n" SKIP_REGULAR_EXPRESSION "${no_device}")
  endif()
endfunction()
example_test(cpu cpu_linear 48 "")
example_test(cuda cuda_attention 2 "no CUDA-capable device;driver version is insufficient;stub library")
example_test(vulkan vulkan_linear 192 "back end is unavailable")
