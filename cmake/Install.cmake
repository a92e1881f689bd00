# The `library` component: the shared library, its headers and its CMake package.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/narrowbit)
set(bundled ${CMAKE_INSTALL_INCLUDEDIR}/narrowbit/bundled)
install(TARGETS narrowbit EXPORT narrowbit
  LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT library
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR} ${bundled})
install(DIRECTORY include/narrowbit TYPE INCLUDE COMPONENT library)
install(FILES ${NARROWBIT_INCLUDE_dlpack}/dlpack/dlpack.h DESTINATION ${bundled}/dlpack COMPONENT library)
install(EXPORT narrowbit NAMESPACE narrowbit:: FILE narrowbitConfig.cmake DESTINATION ${package}
  COMPONENT library)
write_basic_package_version_file(narrowbitConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/narrowbitConfigVersion.cmake DESTINATION ${package} COMPONENT library)

if(SKBUILD)
  # The library is in site-packages/narrowbit/lib, and finds NVIDIA's wheels from there.
  set_target_properties(narrowbit PROPERTIES
    INSTALL_RPATH "$ORIGIN/../../nvidia/cu13/lib;$ORIGIN/../../nvidia/cudnn/lib")
  install(PROGRAMS cmake/wheel_launcher.py DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME narrowbit)
endif()
