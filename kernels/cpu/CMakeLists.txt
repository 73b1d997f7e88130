target_sources(stridemesh_kernels PRIVATE
  arithmetic.cpp copy.cpp elementwise.cpp kernels.cpp lookahead.cpp rows.cpp shuffle.cpp
  simd.cpp tile_shape.cpp tiling.cpp transpose.cpp write_behind.cpp)
target_sources(stridemesh_kernels PRIVATE index_keys.cpp index_rows.cpp quantize.cpp window_sums.cpp)
target_link_libraries(stridemesh_kernels PRIVATE hwy::hwy OpenMP::OpenMP_CXX)
# Highway includes it once for each instruction set.
set_source_files_properties(simd.cpp TARGET_DIRECTORY stridemesh_kernels
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_subdirectory(compute)
