include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/stridemesh)
set(header_dir ${CMAKE_INSTALL_INCLUDEDIR}/stridemesh)

list(TRANSFORM STRIDEMESH_LAYERS PREPEND stridemesh_ OUTPUT_VARIABLE targets)
if(TARGET stridemesh_command)
  # It must find a library that lay outside the system's folders, such as NCCL.
  set_target_properties(stridemesh_command PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  list(APPEND targets stridemesh_command)
endif()
install(TARGETS stridemesh ${targets} EXPORT stridemesh
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT stridemesh NAMESPACE stridemesh:: FILE stridemesh-targets.cmake
        DESTINATION ${package_dir})

install(FILES stridemesh.h DESTINATION ${header_dir})
install(DIRECTORY ${STRIDEMESH_LAYERS} DESTINATION ${header_dir}
        FILES_MATCHING PATTERN *.h
        PATTERN cpu EXCLUDE
        PATTERN cuda EXCLUDE)
install(DIRECTORY testing DESTINATION ${header_dir} FILES_MATCHING PATTERN *.h)
install(DIRECTORY testing DESTINATION ${package_dir} PATTERN *.h EXCLUDE)

configure_package_config_file(cmake/stridemesh-config.cmake.in package/stridemesh-config.cmake
                              INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(package/stridemesh-config-version.cmake
                                 COMPATIBILITY SameMinorVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_dir})
if(STRIDEMESH_HAS_NCCL)
  install(FILES cmake/FindNCCL.cmake DESTINATION ${package_dir})
endif()
