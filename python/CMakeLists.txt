# The extension module. <build>/python is an importable copy of the package, for PYTHONPATH.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)

Python_add_library(narrowbit_python MODULE USE_SABI 3.11 WITH_SOABI
  binding/attention.cpp binding/call.cpp binding/direct.cpp binding/matrix.cpp binding/module.cpp
  binding/resident.cpp binding/tensor.cpp binding/tools.cpp)
target_link_libraries(narrowbit_python PRIVATE narrowbit narrowbit_options)

set(package ${CMAKE_CURRENT_BINARY_DIR}/narrowbit)
set_target_properties(narrowbit_python PROPERTIES
  OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY ${package} BUILD_RPATH $ORIGIN INSTALL_RPATH $ORIGIN/lib)

file(MAKE_DIRECTORY ${package})
file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/narrowbit narrowbit/[a-z_]*)
list(REMOVE_ITEM entries __pycache__)
foreach(entry IN LISTS entries)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/narrowbit/${entry} ${package}/${entry} SYMBOLIC)
endforeach()

if(SKBUILD)
  install(TARGETS narrowbit_python LIBRARY DESTINATION .)
endif()
