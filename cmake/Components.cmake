# Each folder under src/ is one object library. The shared library and the tests link them all.

add_library(narrowbit_options INTERFACE)
target_include_directories(narrowbit_options INTERFACE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_include_directories(narrowbit_options SYSTEM INTERFACE ${NARROWBIT_DEPENDENCY_INCLUDES})
target_compile_options(narrowbit_options INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Werror=switch -Wno-missing-field-initializers>)

function(narrowbit_component name)
  add_library(narrowbit_${name} OBJECT ${ARGN})
  target_link_libraries(narrowbit_${name} PUBLIC narrowbit_options)
  # The sanitizers' builds are not optimized, but for the code in which tests spend their time.
  if(NARROWBIT_SANITIZE AND name MATCHES "^(core|reference|cpu)")
    target_compile_options(narrowbit_${name} PRIVATE -O1)
  endif()
  set_property(GLOBAL APPEND PROPERTY NARROWBIT_COMPONENTS narrowbit_${name})
endfunction()
