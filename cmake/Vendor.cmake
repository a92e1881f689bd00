# The vendor back ends need only headers to build: they load their libraries at run time.
include_guard()

# Sets `reason` to why the back end `name` cannot be built, or to nothing.
function(narrowbit_find_vendor name reason)
  set(${reason} "" PARENT_SCOPE)
  if(NOT "cuda" IN_LIST NARROWBIT_BACKENDS OR NOT CUDAToolkit_FOUND)
    set(${reason} "it needs the cuda back end" PARENT_SCOPE)
    return()
  endif()

  # Headers may come from NVIDIA's wheels, which pip puts on the path of a build's Python.
  find_package(Python QUIET COMPONENTS Interpreter)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
    OUTPUT_VARIABLE python_path ERROR_QUIET)
  set(headers cublasLt.h)
  if(name STREQUAL "cudnn")
    set(headers cudnn.h cudnn_frontend.h nvrtc.h)
  endif()
  set(folders "")
  foreach(header IN LISTS headers)
    string(MAKE_C_IDENTIFIER "NARROWBIT_FOLDER_OF_${header}" folder)
    find_path(${folder} ${header} HINTS ${CUDAToolkit_INCLUDE_DIRS} ${python_path}
      PATH_SUFFIXES include nvidia/cudnn/include nvidia/cu13/include)
    if(NOT ${folder})
      set(${reason} "${header} was not found" PARENT_SCOPE)
    endif()
    list(APPEND folders ${${folder}})
  endforeach()
  set(NARROWBIT_VENDOR_INCLUDES ${folders} PARENT_SCOPE)
endfunction()

# Declares the back end whose headers were just found, and once, the code that both share.
function(narrowbit_vendor_component name)
  if(NOT TARGET narrowbit_vendor)
    set(shared ${PROJECT_SOURCE_DIR}/src/backends/vendor)
    narrowbit_component(vendor ${shared}/library.cpp ${shared}/requirement.cpp)
  endif()
  narrowbit_component(${name} ${ARGN})
  target_include_directories(narrowbit_${name} SYSTEM PRIVATE ${NARROWBIT_VENDOR_INCLUDES})
  target_link_libraries(narrowbit_${name} PUBLIC CUDA::cudart_static ${CMAKE_DL_LIBS})
  target_compile_options(narrowbit_${name} PRIVATE
    $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr --compress-mode=size ${narrowbit_any_card}>)
endfunction()
