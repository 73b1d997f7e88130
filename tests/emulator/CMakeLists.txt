# It needs no CUDA.
add_library(kernel_simulator STATIC simulator.cpp)
target_link_libraries(kernel_simulator PUBLIC stridemesh_kernels)
target_include_directories(kernel_simulator PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
set_target_properties(kernel_simulator PROPERTIES POSITION_INDEPENDENT_CODE ON)
stridemesh_enable_warnings(kernel_simulator)

if(NOT STRIDEMESH_HAS_NCCL OR NOT STRIDEMESH_CUBLAS_HEADERS)
  return()
endif()

# The linker takes these objects first, so it leaves the real libraries and nvcc's kernels out.
add_library(emulator OBJECT cublas.cpp devices.cpp kernels.cpp memory.cpp nccl.cpp nccl_links.cpp
                            streams.cpp)
target_link_libraries(emulator PUBLIC kernel_simulator)
target_include_directories(emulator PRIVATE include)
target_include_directories(emulator SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR}
                                                  ${STRIDEMESH_CUBLAS_HEADERS})
# Without fused multiply-adds, as nvcc builds them.
target_compile_options(emulator PRIVATE -ffp-contract=off -fno-semantic-interposition)
target_link_options(emulator INTERFACE LINKER:--wrap=dlopen,--wrap=dlsym,-Bsymbolic-functions)
set_target_properties(emulator PROPERTIES POSITION_INDEPENDENT_CODE ON)
stridemesh_enable_warnings(emulator)
stridemesh_favour_build_time(emulator)

add_custom_target(emulated ALL)

# Links the objects of a program or module again, on the emulator, into <build>/emulated/<folder>.
function(stridemesh_emulate target folder)
  get_target_property(type ${target} TYPE)
  if(type STREQUAL "EXECUTABLE")
    add_executable(${target}_emulated $<TARGET_OBJECTS:${target}>)
  else()
    add_library(${target}_emulated MODULE $<TARGET_OBJECTS:${target}>)
  endif()
  foreach(property OUTPUT_NAME PREFIX SUFFIX)
    get_property(is_set TARGET ${target} PROPERTY ${property} SET)
    if(is_set)
      get_property(value TARGET ${target} PROPERTY ${property})
      set_property(TARGET ${target}_emulated PROPERTY ${property} "${value}")
    elseif(property STREQUAL "OUTPUT_NAME")
      set_property(TARGET ${target}_emulated PROPERTY OUTPUT_NAME ${target})
    endif()
  endforeach()
  get_target_property(libraries ${target} LINK_LIBRARIES)
  list(REMOVE_ITEM libraries CLI11::CLI11 DLPack::DLPack Python::Module) # Headers alone.
  target_link_libraries(${target}_emulated PRIVATE emulator ${libraries})
  set(folder ${PROJECT_BINARY_DIR}/emulated/${folder})
  set_target_properties(
    ${target}_emulated PROPERTIES LINKER_LANGUAGE CXX RUNTIME_OUTPUT_DIRECTORY ${folder}
                                  LIBRARY_OUTPUT_DIRECTORY ${folder})
  add_dependencies(emulated ${target}_emulated)
endfunction()
