add_library(raw_files STATIC raw_files.cpp)
target_link_libraries(raw_files PUBLIC test_support)
stridemesh_enable_warnings(raw_files)

target_sources(local_tests PRIVATE changing_files_test.cpp dense_files_test.cpp headers_test.cpp
                                   replacing_test.cpp)
target_link_libraries(local_tests PRIVATE raw_files)
target_sources(dist_tests PRIVATE copies_test.cpp dist_files_test.cpp state_dict_test.cpp)
target_link_libraries(dist_tests PRIVATE raw_files)

# The checks against NumPy and the safetensors package drive this program.
add_executable(file_tool faults.cpp file_tool.cpp)
target_include_directories(file_tool PRIVATE ..)
target_link_libraries(file_tool PRIVATE stridemesh_objects) # --wrap does not reach a shared library.
stridemesh_enable_warnings(file_tool)
foreach(call fallocate fcntl fsync link mmap pread pwrite rename unlink)
  target_link_options(file_tool PRIVATE LINKER:--wrap=${call})
endforeach()
set_target_properties(file_tool PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
stridemesh_favour_build_time(file_tool)
stridemesh_favour_build_time(raw_files)

# nfs.sh runs this one in a virtual machine.
add_executable(nfs_check EXCLUDE_FROM_ALL nfs_check.cpp)
target_link_libraries(nfs_check PRIVATE stridemesh)
stridemesh_enable_warnings(nfs_check)
set_target_properties(nfs_check PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
stridemesh_favour_build_time(nfs_check)

foreach(name faults interop)
  stridemesh_add_python_test(files.${name} ${name}_test.py)
  set_property(TEST files.${name} APPEND
               PROPERTY ENVIRONMENT STRIDEMESH_FILE_TOOL=$<TARGET_FILE:file_tool>)
  set_tests_properties(files.${name} PROPERTIES SKIP_REGULAR_EXPRESSION
                                                "skipped: the safetensors package is missing")
endforeach()
