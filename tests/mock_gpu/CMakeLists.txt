# The real back end and communicator on a mock CUDA runtime and NCCL. The linker takes the mocks'
# definitions first, so it leaves the libraries' own, and the real kernels, out.
add_executable(mock_gpu_tests backend_test.cpp mock_cuda.cpp mock_nccl.cpp nccl_test.cpp
                              reshard_test.cpp ../dist/comm/device_checks.cpp)
target_link_libraries(mock_gpu_tests PRIVATE test_support stridemesh_launch GTest::gtest_main)
target_include_directories(mock_gpu_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS}
                                                         ${NCCL_INCLUDE_DIR})
target_compile_options(mock_gpu_tests PRIVATE -O0)
stridemesh_enable_warnings(mock_gpu_tests)

# It has the real library's name, and is loaded first.
if(STRIDEMESH_CUBLAS_HEADERS AND TARGET CUDA::cublas)
  file(STRINGS ${STRIDEMESH_CUBLAS_HEADERS}/cublas_api.h major REGEX "define CUBLAS_VER_MAJOR")
  string(REGEX MATCH "[0-9]+" major "${major}")
  add_library(mock_cublas SHARED mock_cublas.cpp)
  set_target_properties(mock_cublas PROPERTIES OUTPUT_NAME cublas SOVERSION ${major})
  target_include_directories(mock_cublas SYSTEM PUBLIC ${STRIDEMESH_CUBLAS_HEADERS}
                                                       ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_features(mock_cublas PRIVATE cxx_std_20)
  target_sources(mock_gpu_tests PRIVATE cublas_test.cpp ../kernels/cuda/matmul_case.cpp
                                        ../kernels/strided.cpp)
  target_link_libraries(mock_gpu_tests PRIVATE mock_cublas)
endif()
add_test(NAME mock_gpu COMMAND mock_gpu_tests)
