# A project of its own: cmake -S examples/embedding -B build-embedding -DCMAKE_PREFIX_PATH=DIR
cmake_minimum_required(VERSION 3.22)
project(embedding LANGUAGES CXX)

if(NOT TARGET stridemesh::stridemesh)
  find_package(stridemesh 0.1 REQUIRED)
endif()

add_executable(embedding main.cpp)
target_link_libraries(embedding PRIVATE stridemesh::stridemesh)
