# Every dependency is headers only. Each comes from the system if a recent enough one is there, else
# from a prefix made from build-env.yml if there is a conda client, else from its own repository.
# Nothing from that prefix is linked. Sets NARROWBIT_DEPENDENCY_INCLUDES and NARROWBIT_GLSLC.
include(FetchContent)

set(NARROWBIT_BUILD_ENV ${PROJECT_BINARY_DIR}/env CACHE PATH "Where to make the prefix of build-env.yml")
find_program(NARROWBIT_CONDA NAMES micromamba mamba conda DOC "The conda client, or OFF for none")

# Tries once per configuration, and only when something is missing.
function(narrowbit_make_build_env)
  get_property(tried GLOBAL PROPERTY NARROWBIT_BUILD_ENV_TRIED)
  set_property(GLOBAL PROPERTY NARROWBIT_BUILD_ENV_TRIED ON)
  if(tried OR NOT NARROWBIT_CONDA)
    return()
  endif()
  message(STATUS "narrowbit: installing build-env.yml into ${NARROWBIT_BUILD_ENV}")
  execute_process(COMMAND ${PROJECT_SOURCE_DIR}/scripts/conda-env
      ${PROJECT_SOURCE_DIR}/build-env.yml ${NARROWBIT_BUILD_ENV} ${NARROWBIT_CONDA}
    RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
  if(failed)
    message(WARNING "${NARROWBIT_CONDA} could not install build-env.yml:\n${log}")
  endif()
endfunction()

function(narrowbit_validate_header valid folder)
  file(STRINGS ${folder}/${header} matches REGEX "${recent}" LIMIT_COUNT 1)
  if(NOT matches)
    set(${valid} FALSE PARENT_SCOPE)
  endif()
endfunction()

# A copy of `header` is recent enough if one of its lines matches `recent`. In the repository, the
# header is under FOLDER (include by default), which LINK_AS makes visible under another name.
function(narrowbit_dependency name header recent repository tag)
  cmake_parse_arguments(PARSE_ARGV 5 in "" "FOLDER;LINK_AS" "")
  set(found NARROWBIT_INCLUDE_${name})
  find_path(${found} ${header} VALIDATOR narrowbit_validate_header)
  if(NOT ${found})
    narrowbit_make_build_env()
    find_path(${found} ${header} PATHS ${NARROWBIT_BUILD_ENV}/include NO_DEFAULT_PATH
      VALIDATOR narrowbit_validate_header)
  endif()
  set(folder ${${found}})
  if(NOT folder)
    FetchContent_Declare(${name} GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag}
      GIT_SHALLOW ON GIT_SUBMODULES "" SOURCE_SUBDIR headers-only)
    FetchContent_MakeAvailable(${name})
    if(NOT in_FOLDER)
      set(in_FOLDER include)
    endif()
    set(folder ${${name}_SOURCE_DIR}/${in_FOLDER})
    if(in_LINK_AS)
      file(MAKE_DIRECTORY ${${name}_BINARY_DIR})
      file(CREATE_LINK ${folder} ${${name}_BINARY_DIR}/${in_LINK_AS} SYMBOLIC)
      set(folder ${${name}_BINARY_DIR})
    endif()
  endif()
  set(${found} ${folder} PARENT_SCOPE)
  list(APPEND NARROWBIT_DEPENDENCY_INCLUDES ${folder})
  list(REMOVE_DUPLICATES NARROWBIT_DEPENDENCY_INCLUDES)
  set(NARROWBIT_DEPENDENCY_INCLUDES ${NARROWBIT_DEPENDENCY_INCLUDES} PARENT_SCOPE)
endfunction()

function(narrowbit_validate_glslc valid program)
  set(probe ${PROJECT_BINARY_DIR}/CMakeFiles/probe.comp)
  file(WRITE ${probe} "#version 460\n#extension GL_KHR_cooperative_matrix : require\n"
    "#extension GL_EXT_bfloat16 : require\nvoid main() {}\n")
  execute_process(COMMAND ${program} --target-env=vulkan1.3 ${probe} -o ${probe}.spv
    RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
  if(failed)
    set(${valid} FALSE PARENT_SCOPE)
  endif()
endfunction()

set(NARROWBIT_DEPENDENCY_INCLUDES "")
narrowbit_dependency(dlpack dlpack/dlpack.h "MINOR_VERSION ([3-9]|[1-9][0-9])" dmlc/dlpack v1.3)
narrowbit_dependency(fmt fmt/base.h "FMT_VERSION 1[2-9]" fmtlib/fmt 12.2.0)
narrowbit_dependency(json nlohmann/json.hpp "version 3.1[1-9]" nlohmann/json v3.12.0)
narrowbit_dependency(cli11 CLI/Version.hpp "CLI11_VERSION \"2.([5-9]|[1-9][0-9])" CLIUtils/CLI11 v2.7.2)
narrowbit_dependency(indicators indicators/progress_bar.hpp "ProgressBar" p-ranav/indicators v2.3)
if("cpu" IN_LIST NARROWBIT_BACKENDS)
  narrowbit_dependency(highway hwy/base.h "HWY_MINOR ([4-9]|[1-9][0-9])" google/highway 1.4.0 FOLDER .)
endif()
if("vulkan" IN_LIST NARROWBIT_BACKENDS)
  find_program(NARROWBIT_GLSLC glslc VALIDATOR narrowbit_validate_glslc)
  if(NOT NARROWBIT_GLSLC)
    narrowbit_make_build_env()
    find_program(NARROWBIT_GLSLC glslc PATHS ${NARROWBIT_BUILD_ENV}/bin NO_DEFAULT_PATH
      VALIDATOR narrowbit_validate_glslc)
  endif()
  if(NARROWBIT_GLSLC)
    narrowbit_dependency(vulkan vulkan/vulkan.hpp "VK_HEADER_VERSION == (3[4-9]|[4-9][0-9])[0-9]"
      KhronosGroup/Vulkan-Headers v1.4.341)
    narrowbit_dependency(vma vma/vk_mem_alloc.h "Version 3.[3-9]"
      GPUOpen-LibrariesAndSDKs/VulkanMemoryAllocator v3.3.0 LINK_AS vma)
  endif()
endif()
