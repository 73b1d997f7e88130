target_sources(local_tests PRIVATE
  creation_test.cpp elementwise_test.cpp fused_test.cpp matmul_test.cpp numbers.cpp reduce_test.cpp)
target_link_libraries(local_tests PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
add_subdirectory(blas)
