narrowbit_test(measure check_test.cpp model_test.cpp program_test.cpp timing_test.cpp)
target_compile_definitions(measure_test PRIVATE NARROWBIT_PROGRAM="$<TARGET_FILE:narrowbit_cli>")
add_dependencies(measure_test narrowbit_cli)

# The conformance check itself, on whatever this machine has. A software Vulkan device takes seconds to
# compile each configuration, so tests/vulkan checks a choice of them.
set(backends ${NARROWBIT_BACKENDS})
list(REMOVE_ITEM backends vulkan)
foreach(backend IN LISTS backends)
  add_test(NAME Conformance.${backend} COMMAND narrowbit_cli check --backend ${backend} --quick)
  set_tests_properties(Conformance.${backend} PROPERTIES SKIP_REGULAR_EXPRESSION "back end is unavailable")
endforeach()
