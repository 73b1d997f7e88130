# The real back end and communicator on a mock CUDA runtime and NCCL. The linker takes the mocks'
# definitions first, so it leaves the libraries' own, and the real kernels, out.
add_executable(mock_gpu_tests backend_test.cpp mock_cuda.cpp mock_nccl.cpp nccl_test.cpp
                              reshard_test.cpp ../dist/comm/device_checks.cpp)
target_link_libraries(mock_gpu_tests PRIVATE test_support stridemesh_launch GTest::gtest_main)
target_include_directories(mock_gpu_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS}
                                                         ${NCCL_INCLUDE_DIR})
target_compile_options(mock_gpu_tests PRIVATE -O0)
stridemesh_enable_warnings(mock_gpu_tests)
add_test(NAME mock_gpu COMMAND mock_gpu_tests)
