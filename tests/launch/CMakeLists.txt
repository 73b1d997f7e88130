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
