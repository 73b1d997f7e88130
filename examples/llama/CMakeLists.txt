# A project of its own: cmake -S examples/llama -B build-llama -DCMAKE_PREFIX_PATH=DIR
cmake_minimum_required(VERSION 3.22)
project(llama LANGUAGES CXX)

if(NOT TARGET stridemesh::stridemesh)
  find_package(stridemesh 0.1 REQUIRED)
endif()

add_executable(llama main.cpp)
target_link_libraries(llama PRIVATE stridemesh::stridemesh)
