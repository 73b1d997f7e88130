include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/stridemesh)
set(header_dir ${CMAKE_INSTALL_INCLUDEDIR}/stridemesh)

set(targets stridemesh)
if(TARGET stridemesh_command)
  file(RELATIVE_PATH to_library ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_property(TARGET stridemesh_command APPEND PROPERTY INSTALL_RPATH $ORIGIN/${to_library})
  list(APPEND targets stridemesh_command)
endif()
install(TARGETS ${targets} EXPORT stridemesh
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT stridemesh NAMESPACE stridemesh:: FILE stridemesh-targets.cmake
        DESTINATION ${package_dir})

install(FILES stridemesh.h ${STRIDEMESH_INCLUDE_DIR}/stridemesh/version.h DESTINATION ${header_dir})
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
