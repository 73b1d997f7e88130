# It needs no CUDA.
add_library(kernel_simulator STATIC simulator.cpp)
target_link_libraries(kernel_simulator PUBLIC stridemesh_headers)
target_include_directories(kernel_simulator PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
set_target_properties(kernel_simulator PROPERTIES POSITION_INDEPENDENT_CODE ON)
stridemesh_enable_warnings(kernel_simulator)

if(NOT STRIDEMESH_HAS_NCCL OR NOT STRIDEMESH_CUBLAS_HEADERS)
  return()
endif()

# The linker takes these objects first, so it leaves the real libraries out.
add_library(emulator OBJECT cublas.cpp devices.cpp graphs.cpp kernels.cpp memory.cpp nccl.cpp
                            nccl_links.cpp streams.cpp)
target_link_libraries(emulator PUBLIC kernel_simulator)
target_include_directories(emulator PRIVATE include)
set(cuda_headers ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR} ${STRIDEMESH_CUBLAS_HEADERS})
target_include_directories(emulator SYSTEM PRIVATE ${cuda_headers})
# Without fused multiply-adds, as nvcc builds them.
target_compile_options(emulator PRIVATE -ffp-contract=off -fno-semantic-interposition)
set_target_properties(emulator PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD OFF)
stridemesh_enable_warnings(emulator)
stridemesh_favour_build_time(emulator)

# With this folder on LD_LIBRARY_PATH, any program that uses the library runs on the emulator.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulated)
stridemesh_add_shared_library(stridemesh_emulated emulator stridemesh_host_objects)
target_link_libraries(stridemesh_emulated PUBLIC MPI::MPI_CXX)
target_link_options(stridemesh_emulated PRIVATE LINKER:--wrap=dlopen,--wrap=dlsym,--as-needed)
target_include_directories(stridemesh_emulated SYSTEM INTERFACE ${cuda_headers})
