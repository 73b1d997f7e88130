# A project of its own: cmake -S examples/train -B build-train -DCMAKE_PREFIX_PATH=DIR
cmake_minimum_required(VERSION 3.22)
project(train LANGUAGES CXX)

if(NOT TARGET stridemesh::stridemesh)
  find_package(stridemesh 0.1 REQUIRED)
endif()

add_executable(train main.cpp)
target_link_libraries(train PRIVATE stridemesh::stridemesh)
target_compile_definitions(train PRIVATE DEFAULT_TEXT="${CMAKE_CURRENT_SOURCE_DIR}/../../README.md")
