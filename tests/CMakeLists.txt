include(support/add_tests.cmake)

add_subdirectory(support)
add_subdirectory(emulator)

# Few binaries keep links quick. Each folder adds its sources to one of them.
add_executable(local_tests)
target_link_libraries(local_tests PRIVATE test_support stridemesh GTest::gtest_main)
target_include_directories(local_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
stridemesh_enable_warnings(local_tests)
add_subdirectory(dense)
add_subdirectory(kernels)
add_subdirectory(transform)
add_subdirectory(arch)
add_test(NAME local COMMAND local_tests)

# Its tests call on_ranks(), so each runs on threads and under mpirun.
add_executable(dist_tests support/dist_main.cpp)
target_link_libraries(dist_tests PRIVATE test_support stridemesh::testing)
target_compile_definitions(dist_tests PRIVATE ${STRIDEMESH_MPI_DEFINITIONS})
stridemesh_enable_warnings(dist_tests)
add_subdirectory(dist)
add_subdirectory(io)
add_subdirectory(launch)
add_subdirectory(testing)
add_subdirectory(reference)
if(STRIDEMESH_BUILD_PYTHON)
  add_subdirectory(docs)
  add_subdirectory(python)
endif()
if(TARGET emulator)
  add_subdirectory(gpu)
endif()

# The part of dist_tests in which threads meet, for a build with ThreadSanitizer.
add_executable(
  thread_tests EXCLUDE_FROM_ALL
  dist/comm/communicator_test.cpp
  dist/comm/failure_test.cpp
  dist/comm/ucx_ranks.cpp
  dist/fixtures.cpp
  dist/oracle.cpp
  dist/reshard_test.cpp
  dist/transfer/transfer_test.cpp
  support/dist_main.cpp
  ../tools/command/reference.cpp)
target_link_libraries(thread_tests PRIVATE test_support stridemesh::testing)
set_target_properties(thread_tests PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

stridemesh_add_example(weight_sync 6)
stridemesh_add_example(embedding 3)
stridemesh_add_example(custom_kernel 3)
stridemesh_add_example(halo 4 periodic)
stridemesh_add_mpi_test(example.halo.closed 3 halo)
stridemesh_add_example(train 4 2 50)
stridemesh_add_example(block_cyclic 4 613 419 2)

stridemesh_add_test(NAME dist TARGET dist_tests THREADS RANKS 1 2 3 4)
stridemesh_add_test(NAME dist.custom TARGET dist_tests THREADS RANKS 3 ARGS --device=custom)
stridemesh_add_test(NAME dist.cuda TARGET dist_tests THREADS RANKS 2 ARGS --device=cuda
                    PROPERTIES LABELS gpu)
stridemesh_add_test(NAME dist.nccl TARGET dist_tests RANKS 2 4 ARGS --comm=nccl
                    PROPERTIES LABELS gpu)

stridemesh_add_python_test(layers layers_test.py)
stridemesh_add_python_test(package package_test.py)

stridemesh_enable_warnings(stridemesh_testing)
foreach(target stridemesh_testing test_support local_tests dist_tests)
  stridemesh_favour_build_time(${target})
endforeach()
