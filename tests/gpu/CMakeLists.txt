add_executable(gpu_job_tests job_test.cpp)
target_link_libraries(gpu_job_tests PRIVATE test_support stridemesh_launch NCCL::nccl
                                            CUDA::cudart_static)
target_compile_definitions(gpu_job_tests PRIVATE ${STRIDEMESH_MPI_DEFINITIONS})

# These look inside the emulator, so they run on it alone.
add_executable(
  emulator_tests backend_test.cpp cublas_test.cpp emulator_test.cpp nccl_test.cpp reshard_test.cpp
                 ../dist/comm/device_checks.cpp ../kernels/cuda/matmul_case.cpp ../kernels/strided.cpp)
target_link_libraries(emulator_tests PRIVATE emulator test_support stridemesh_launch
                                             GTest::gtest_main)
set_target_properties(emulator_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY
                                                ${PROJECT_BINARY_DIR}/emulated/bin)
add_dependencies(emulated emulator_tests)

foreach(target gpu_job_tests emulator_tests)
  target_compile_options(${target} PRIVATE -O0)
  stridemesh_enable_warnings(${target})
endforeach()

foreach(program stridemesh_command local_tests dist_tests gpu_job_tests)
  stridemesh_emulate(${program} bin)
endforeach()

if(NOT STRIDEMESH_BUILD_PYTHON)
  return()
endif()
stridemesh_emulate(stridemesh_python python/stridemesh)
set(package ${PROJECT_BINARY_DIR}/emulated/python/stridemesh)
file(MAKE_DIRECTORY ${package})
file(GLOB entries CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/stridemesh/*)
list(FILTER entries EXCLUDE REGEX __pycache__)
foreach(entry IN LISTS entries)
  cmake_path(GET entry FILENAME name)
  file(CREATE_LINK ${entry} ${package}/${name} SYMBOLIC)
endforeach()

add_test(NAME gpu.emulated COMMAND ${PROJECT_SOURCE_DIR}/tests/gpu.sh --emulated --no-build)
set_tests_properties(
  gpu.emulated PROPERTIES ENVIRONMENT "STRIDEMESH_BUILD_DIR=${PROJECT_BINARY_DIR};PYTHON=${Python_EXECUTABLE}"
                          PROCESSORS 2 TIMEOUT 1800)
stridemesh_add_python_test(gpu.script script_test.py)
