# The library must export exactly the names in exports.txt, from which none may ever be removed.
execute_process(COMMAND ${NM} --dynamic --defined-only --format=posix ${LIBRARY}
  OUTPUT_VARIABLE table COMMAND_ERROR_IS_FATAL ANY)
string(REGEX REPLACE " [^\n]*" "" exported "${table}")
string(REGEX MATCHALL "[^\n]+" exported "${exported}")
file(STRINGS ${CMAKE_CURRENT_LIST_DIR}/exports.txt listed)

set(unlisted ${exported})
set(missing ${listed})
list(REMOVE_ITEM unlisted ${listed})
list(REMOVE_ITEM missing ${exported})
if(unlisted OR missing)
  message(FATAL_ERROR "Exported but not in exports.txt: ${unlisted}\nListed but not exported: ${missing}")
endif()
