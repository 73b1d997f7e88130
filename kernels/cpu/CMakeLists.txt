target_sources(stridemesh_kernels PRIVATE
  arithmetic.cpp copy.cpp elementwise.cpp kernels.cpp lookahead.cpp simd.cpp tile_shape.cpp
  tiling.cpp)
target_sources(stridemesh_kernels PRIVATE index_keys.cpp index_rows.cpp)
target_link_libraries(stridemesh_kernels PRIVATE hwy::hwy OpenMP::OpenMP_CXX)
