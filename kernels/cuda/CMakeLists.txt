if(NOT STRIDEMESH_HAS_CUDA)
  target_sources(stridemesh_kernels PRIVATE stub.cpp)
  return()
endif()

# A target of its own hides the CUDA language and these flags from whoever links the library.
add_library(stridemesh_cuda_kernels OBJECT index.cu kernels.cu)
set_target_properties(stridemesh_cuda_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(stridemesh_cuda_kernels PRIVATE ${STRIDEMESH_INCLUDE_DIR})
target_link_libraries(stridemesh_cuda_kernels PRIVATE Boost::headers)
if(CMAKE_VERSION VERSION_LESS 3.25.2) # It does not know that nvcc has C++20.
  target_compile_options(stridemesh_cuda_kernels PRIVATE -std=c++20)
else()
  target_compile_features(stridemesh_cuda_kernels PRIVATE cuda_std_20)
endif()
# Without fused multiply-adds, complex products round as they do on the host.
target_compile_options(stridemesh_cuda_kernels PRIVATE --fmad=false
                       $<$<BOOL:${STRIDEMESH_WERROR}>:--Werror=all-warnings>)
target_sources(stridemesh_kernels PRIVATE $<TARGET_OBJECTS:stridemesh_cuda_kernels>)
target_link_libraries(stridemesh_kernels PRIVATE CUDA::cudart_static)
