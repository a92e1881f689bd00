if("cpu" IN_LIST NARROWBIT_BACKENDS)
  narrowbit_test(cpu attention_test.cpp backend_test.cpp linear_test.cpp quantize_test.cpp)

  # Emulated processors, where a stray AVX instruction traps: one lacks AVX, and one has AVX2 but no
  # way to save its registers. qemu cannot map a sanitizer's shadow memory.
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64 AND NOT NARROWBIT_SANITIZE)
    find_program(NARROWBIT_QEMU qemu-x86_64)
    foreach(model Nehalem max,-xsave)
      add_test(NAME CpuEmulated.${model} COMMAND ${NARROWBIT_QEMU} -cpu ${model} $<TARGET_FILE:cpu_test>
        --gtest_filter=CpuBackend.*:*.AppliesBias*:*.ExtremeCodes*:*.PaddingStays*:*.Merge*:*.RoundsEvery*)
      if(NOT NARROWBIT_QEMU)
        set_tests_properties(CpuEmulated.${model} PROPERTIES DISABLED ON)
      endif()
    endforeach()
  endif()
endif()
