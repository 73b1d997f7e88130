# A project of its own: cmake -S examples/quickstart -B build-quickstart -DCMAKE_PREFIX_PATH=DIR
cmake_minimum_required(VERSION 3.22)
project(quickstart LANGUAGES CXX)

if(NOT TARGET stridemesh::stridemesh)
  find_package(stridemesh 0.1 REQUIRED)
endif()

add_executable(quickstart main.cpp)
target_link_libraries(quickstart PRIVATE stridemesh::stridemesh)
