narrowbit_test(core codec_test.cpp lru_cache_test.cpp problem_test.cpp reference_test.cpp takes_test.cpp)
