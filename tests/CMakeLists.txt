find_package(GTest REQUIRED CONFIG)

add_subdirectory(support)

# Few binaries keep links quick. Each folder adds its sources to one of them.
add_executable(local_tests support/test_devices.h)
target_link_libraries(local_tests PRIVATE test_support GTest::gtest_main)
target_include_directories(local_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
stridemesh_enable_warnings(local_tests)
add_subdirectory(dense)
add_subdirectory(kernels)
add_subdirectory(transform)
add_test(NAME local COMMAND local_tests)

# Its tests call on_ranks(), so each runs on threads and under mpirun.
add_executable(dist_tests support/mpi_ranks.cpp)
target_link_libraries(dist_tests PRIVATE test_support stridemesh_launch)
target_compile_definitions(dist_tests PRIVATE ${STRIDEMESH_MPI_DEFINITIONS})
stridemesh_enable_warnings(dist_tests)
add_subdirectory(dist)
add_subdirectory(launch)
if(STRIDEMESH_HAS_NCCL)
  add_subdirectory(mock_gpu)
endif()

add_test(NAME dist.threads COMMAND dist_tests)
foreach(ranks RANGE 1 4)
  add_test(NAME dist.mpi.${ranks} COMMAND ${MPIEXEC_EXECUTABLE} --allow-run-as-root --oversubscribe
           --bind-to none -x OMP_NUM_THREADS=1 -n ${ranks} $<TARGET_FILE:dist_tests> --comm=mpi)
endforeach()
