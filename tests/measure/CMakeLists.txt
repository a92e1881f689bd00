narrowbit_test(measure check_test.cpp model_test.cpp program_test.cpp timing_test.cpp)
target_compile_definitions(measure_test PRIVATE NARROWBIT_PROGRAM="$<TARGET_FILE:narrowbit_cli>")
target_compile_options(measure_test PRIVATE -O0)
add_dependencies(measure_test narrowbit_cli)

# The conformance check itself, on whatever this machine has.
foreach(backend IN LISTS NARROWBIT_BACKENDS)
  add_test(NAME Conformance.${backend} COMMAND narrowbit_cli check --backend ${backend} --quick)
  set_tests_properties(Conformance.${backend} PROPERTIES SKIP_REGULAR_EXPRESSION "back end is unavailable")
endforeach()
