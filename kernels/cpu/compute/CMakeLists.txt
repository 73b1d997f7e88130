set(loops layer_loops.cpp plain_loops.cpp vector_loops.cpp)
target_sources(stridemesh_kernels PRIVATE
  blas.cpp creation.cpp element_kernel.cpp load_openblas.cpp matmul.cpp reduce.cpp reduce_plan.cpp
  attention.cpp layers.cpp sort.cpp ${loops})

# The compiler vectorises these loops.
set_source_files_properties(${loops} TARGET_DIRECTORY stridemesh_kernels PROPERTIES
  COMPILE_OPTIONS "-ftree-vectorize;-fno-math-errno;-fno-trapping-math"
  SKIP_UNITY_BUILD_INCLUSION ON)

set_source_files_properties(blas.cpp TARGET_DIRECTORY stridemesh_kernels PROPERTIES
  COMPILE_DEFINITIONS STRIDEMESH_OPENBLAS_LIBRARY="${STRIDEMESH_OPENBLAS_LIBRARY}")
target_link_libraries(stridemesh_kernels PRIVATE ${CMAKE_DL_LIBS})
