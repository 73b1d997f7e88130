cmake_minimum_required(VERSION 3.22)
project(stridemesh VERSION 0.1.0 LANGUAGES CXX DESCRIPTION "Sharded, strided tensors")

option(STRIDEMESH_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(STRIDEMESH_BUILD_BENCH "Build the benchmarks" OFF)
option(STRIDEMESH_WERROR "Treat compiler warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "The type of build" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endif()

include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)
include(cmake/layers.cmake)

foreach(layer IN LISTS STRIDEMESH_LAYERS)
  add_subdirectory(${layer})
endforeach()

add_library(stridemesh INTERFACE)
add_library(stridemesh::stridemesh ALIAS stridemesh)
target_link_libraries(stridemesh INTERFACE stridemesh_launch)

if(STRIDEMESH_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(STRIDEMESH_BUILD_BENCH)
  add_subdirectory(bench)
endif()
