add_executable(narrowbit_cli arguments.cpp main.cpp printers.cpp terminal.cpp)
target_link_libraries(narrowbit_cli PRIVATE narrowbit)
target_compile_definitions(narrowbit_cli PRIVATE FMT_HEADER_ONLY)
# Nothing here is hot, and CLI11 takes half as long to compile this way.
target_compile_options(narrowbit_cli PRIVATE -Wall -Wextra -O0)
set_target_properties(narrowbit_cli PROPERTIES OUTPUT_NAME narrowbit INSTALL_RPATH $ORIGIN/../lib)
install(TARGETS narrowbit_cli RUNTIME DESTINATION bin)
