find_package(benchmark REQUIRED CONFIG)
find_package(CLI11 REQUIRED CONFIG)

# stridemesh_add_bench(<name> <library> <source>...) builds bin/<name>.
function(stridemesh_add_bench name library)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE ${library} benchmark::benchmark)
  stridemesh_enable_warnings(${name})
endfunction()

stridemesh_add_bench(copy_bench stridemesh_transform
  copy/cases.cpp copy/main.cpp copy/measure.cpp copy/report.cpp)
stridemesh_add_bench(index_bench stridemesh_transform indexing/main.cpp)
foreach(bench copy_bench index_bench)
  target_link_libraries(${bench} PRIVATE CLI11::CLI11 OpenMP::OpenMP_CXX)
  if(STRIDEMESH_HAS_CUDA)
    target_sources(${bench} PRIVATE copy/cuda/memcpy.cpp)
    target_link_libraries(${bench} PRIVATE CUDA::cudart_static)
  else()
    target_sources(${bench} PRIVATE copy/cuda/stub.cpp)
  endif()
endforeach()

stridemesh_add_bench(view_bench stridemesh_launch view_bench.cpp)
stridemesh_add_bench(reshard_bench stridemesh_launch reshard_bench.cpp)
target_link_libraries(reshard_bench PRIVATE OpenMP::OpenMP_CXX)
target_compile_definitions(reshard_bench PRIVATE ${STRIDEMESH_MPI_DEFINITIONS})
stridemesh_add_bench(checkpoint_bench stridemesh_launch checkpoint_bench.cpp)
target_link_libraries(checkpoint_bench PRIVATE CLI11::CLI11)
