add_executable(gpu_job_tests job_test.cpp job_transfer_test.cpp)
# The emulated library comes before the shared runtime, so it takes this program's own calls too.
target_link_libraries(gpu_job_tests PRIVATE test_support stridemesh NCCL::nccl CUDA::cudart)
target_compile_definitions(gpu_job_tests PRIVATE ${STRIDEMESH_MPI_DEFINITIONS})

# These look inside the emulator, so they run on it alone.
add_executable(
  emulator_tests backend_test.cpp counts_test.cpp cublas_test.cpp emulator_test.cpp nccl_test.cpp
                 reshard_test.cpp transfer_test.cpp
                 ../dist/comm/device_checks.cpp ../kernels/cuda/matmul_case.cpp ../kernels/strided.cpp)
target_link_libraries(emulator_tests PRIVATE test_support stridemesh_emulated GTest::gtest_main)

# Only `tests/gpu.sh tiles` has nvcc build the sweep's many kernels.
stridemesh_add_cuda_objects(tile_candidates EXCLUDE_FROM_ALL tile_candidates.cu)
add_executable(tile_sweep EXCLUDE_FROM_ALL tile_sweep.cpp)
target_link_libraries(tile_sweep PRIVATE tile_candidates stridemesh CUDA::cudart_static)
set_target_properties(tile_sweep PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
add_executable(emulated_tile_sweep tile_sweep.cpp ../emulator/tile_candidates.cpp)
target_include_directories(emulated_tile_sweep PRIVATE .. ../emulator/include)
target_link_libraries(emulated_tile_sweep PRIVATE stridemesh_emulated)

foreach(target gpu_job_tests emulator_tests emulated_tile_sweep)
  target_compile_options(${target} PRIVATE -O0)
  stridemesh_enable_warnings(${target})
endforeach()

if(NOT STRIDEMESH_BUILD_PYTHON)
  return()
endif()

add_test(NAME gpu.emulated COMMAND ${PROJECT_SOURCE_DIR}/tests/gpu.sh --emulated --no-build)
set_tests_properties(
  gpu.emulated PROPERTIES ENVIRONMENT "STRIDEMESH_BUILD_DIR=${PROJECT_BINARY_DIR};PYTHON=${Python_EXECUTABLE}"
                          PROCESSORS 2 TIMEOUT 1800)
stridemesh_add_python_test(gpu.script script_test.py)
