# The tests run the kernels on the host, so these are built without CUDA too.
target_sources(stridemesh_kernels PRIVATE compute/reduce_grid.cpp table_writer.cpp)

if(NOT STRIDEMESH_HAS_CUDA)
  target_sources(stridemesh_kernels PRIVATE stub.cpp)
  return()
endif()

# stridemesh_add_cuda_objects(<target> <source>...). A target of its own hides the CUDA language and
# these flags from whoever links the objects. It is a macro, since it sets variables of the folder.
macro(stridemesh_add_cuda_objects target)
  # These flags reach only the host code, which plans launches. At -O3 it takes a third of the time.
  string(REPLACE -O3 -O1 CMAKE_CUDA_FLAGS_RELEASE "${CMAKE_CUDA_FLAGS_RELEASE}")
  add_library(${target} OBJECT ${ARGN})
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD OFF)
  target_include_directories(${target} PRIVATE ${STRIDEMESH_INCLUDE_DIR})
  target_link_libraries(${target} PRIVATE Boost::headers)
  if(CMAKE_VERSION VERSION_LESS 3.25.2) # It does not know that nvcc has C++20.
    set(CMAKE_CUDA_STANDARD_DEFAULT "") # Or it may add an older standard after ours.
    target_compile_options(${target} PRIVATE -std=c++20)
  else()
    target_compile_features(${target} PRIVATE cuda_std_20)
  endif()
  # Without fused multiply-adds, complex products round as they do on the host.
  target_compile_options(${target} PRIVATE --fmad=false
                         $<$<BOOL:${STRIDEMESH_WERROR}>:--Werror=all-warnings>)
endmacro()

stridemesh_add_cuda_objects(
  stridemesh_cuda_kernels compute/elementwise.cu compute/kernels.cu index.cu kernels.cu
  compute/attention.cu compute/layers.cu compute/math.cu)
# A copy that spills registers moves its bytes through local memory too, which only a GPU would show.
set_source_files_properties(kernels.cu PROPERTIES COMPILE_OPTIONS
                            -Xptxas=--warn-on-spills$<$<BOOL:${STRIDEMESH_WERROR}>:$<COMMA>--warning-as-error>)
target_sources(stridemesh_objects INTERFACE $<TARGET_OBJECTS:stridemesh_cuda_kernels>)
target_link_libraries(stridemesh_kernels PRIVATE CUDA::cudart_static)

# cuBLAS is not linked: the first matmul loads it.
find_path(STRIDEMESH_CUBLAS_HEADERS cublas_v2.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(STRIDEMESH_CUBLAS_HEADERS AND TARGET CUDA::cublas)
  get_target_property(cublas CUDA::cublas IMPORTED_LOCATION)
  cmake_path(GET cublas PARENT_PATH cublas_folder)
  target_sources(stridemesh_kernels PRIVATE compute/cublas.cpp)
  target_link_libraries(stridemesh_kernels PRIVATE ${CMAKE_DL_LIBS})
  set_source_files_properties(
    compute/cublas.cpp TARGET_DIRECTORY stridemesh_kernels
    PROPERTIES COMPILE_DEFINITIONS STRIDEMESH_CUBLAS_FOLDER="${cublas_folder}"
               INCLUDE_DIRECTORIES ${STRIDEMESH_CUBLAS_HEADERS})
else()
  message(STATUS "cuBLAS: not found, so matmul of floats on a GPU will throw")
  target_sources(stridemesh_kernels PRIVATE compute/cublas_stub.cpp)
endif()
