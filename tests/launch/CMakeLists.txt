target_sources(dist_tests PRIVATE run_check_test.cpp startup_test.cpp verify_test.cpp)
target_link_libraries(dist_tests PRIVATE stridemesh_subcommands)

add_executable(mpi_scenarios mpi_scenarios.cpp)
set_target_properties(mpi_scenarios PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(mpi_scenarios PRIVATE test_support stridemesh)
target_compile_definitions(mpi_scenarios PRIVATE ${STRIDEMESH_MPI_DEFINITIONS})
stridemesh_enable_warnings(mpi_scenarios)
stridemesh_favour_build_time(mpi_scenarios)

stridemesh_add_python_test(scripts scripts_test.py)
stridemesh_add_python_test(command command_test.py)
stridemesh_add_python_test(verify verify_test.py)
stridemesh_add_python_test(two_hosts two_hosts_test.py)
set_property(TEST two_hosts APPEND PROPERTY ENVIRONMENT STRIDEMESH_MPIRUN=${MPIEXEC_EXECUTABLE})
set_tests_properties(two_hosts PROPERTIES PROCESSORS 4 SKIP_REGULAR_EXPRESSION
                                          "network namespaces are not permitted")
stridemesh_add_python_test(mpi_job mpi_job_test.py)
stridemesh_add_python_test(joining joining_test.py)

# The library as the wheel has it, which loads MPI. With this folder on LD_LIBRARY_PATH, it takes
# the place of the usual one.
if(STRIDEMESH_BUILD_PYTHON AND MPI_CXX_HEADER_DIR)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/without_mpi)
  add_library(objects_without_mpi INTERFACE)
  stridemesh_add_objects(mpi_loader objects_without_mpi ${PROJECT_SOURCE_DIR}/dist/transport/mpi_loader.cpp)
  if(STRIDEMESH_HAS_CUDA)
    target_sources(objects_without_mpi INTERFACE $<TARGET_OBJECTS:stridemesh_cuda_kernels>)
  endif()
  stridemesh_add_shared_library(stridemesh_without_mpi objects_without_mpi stridemesh_layer_objects)
  stridemesh_add_mpi_module(stridemesh_without_mpi ${MPI_CXX_HEADER_DIR})
endif()
