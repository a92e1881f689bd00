# Each tuning/*.json becomes a string in the library.
file(GLOB tables CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tuning/*.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${tables})
set(files "")
foreach(table IN LISTS tables)
  cmake_path(GET table FILENAME name)
  file(READ ${table} json)
  string(APPEND files "{\"${name}\", R\"json(${json})json\"},\n")
endforeach()
configure_file(shipped.cpp.in shipped.cpp @ONLY)

narrowbit_component(dispatch
  backends.cpp defaults.cpp dispatcher.cpp recipe.cpp selector.cpp sequence.cpp table.cpp table_file.cpp
  tuning.cpp unmeasured.cpp ${CMAKE_CURRENT_BINARY_DIR}/shipped.cpp)
