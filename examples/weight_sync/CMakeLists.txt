# A project of its own: cmake -S examples/weight_sync -B build-weight_sync -DCMAKE_PREFIX_PATH=DIR
cmake_minimum_required(VERSION 3.22)
project(weight_sync LANGUAGES CXX)

if(NOT TARGET stridemesh::stridemesh)
  find_package(stridemesh 0.1 REQUIRED)
endif()

add_executable(weight_sync main.cpp)
target_link_libraries(weight_sync PRIVATE stridemesh::stridemesh)
