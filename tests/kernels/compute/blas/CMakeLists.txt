add_executable(blas_probe probe.cpp)
target_link_libraries(blas_probe PRIVATE stridemesh)
stridemesh_enable_warnings(blas_probe)
add_library(other_openblas MODULE other_openblas.cpp)

stridemesh_add_python_test(blas blas_test.py)
set_property(TEST blas APPEND PROPERTY ENVIRONMENT BLAS_PROBE=$<TARGET_FILE:blas_probe>
             OWN_OPENBLAS=${STRIDEMESH_OPENBLAS_LIBRARY} OTHER_OPENBLAS=$<TARGET_FILE:other_openblas>)
