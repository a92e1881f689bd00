narrowbit_test(dispatch dispatcher_test.cpp shipped_test.cpp table_test.cpp)
target_compile_definitions(dispatch_test PRIVATE SOURCE_FOLDER="${PROJECT_SOURCE_DIR}")
