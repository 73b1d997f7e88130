target_sources(local_tests PRIVATE
  builtins_test.cpp planning_test.cpp registry_test.cpp small_float_test.cpp strided.cpp
  window_sums_test.cpp)

# These need no CUDA: they run the kernels' code on the host. -O3 would triple their build time.
set(cuda_tests cuda/index_test.cpp cuda/indexing_test.cpp cuda/kernels_test.cpp)
target_sources(local_tests PRIVATE ${cuda_tests})
target_link_libraries(local_tests PRIVATE kernel_simulator)
set_source_files_properties(${cuda_tests} TARGET_DIRECTORY local_tests PROPERTIES COMPILE_OPTIONS -O1)

add_subdirectory(compute)
target_sources(local_tests PRIVATE cuda/compute_test.cpp cuda/large_test.cpp cuda/matmul_case.cpp
                                   cuda/layers_test.cpp cuda/simulated_compute.cpp)
