# A project of its own: cmake -S examples/custom_kernel -B build-custom_kernel -DCMAKE_PREFIX_PATH=DIR
cmake_minimum_required(VERSION 3.22)
project(custom_kernel LANGUAGES CXX)

if(NOT TARGET stridemesh::stridemesh)
  find_package(stridemesh 0.1 REQUIRED)
endif()

add_executable(custom_kernel main.cpp)
target_link_libraries(custom_kernel PRIVATE stridemesh::stridemesh)
