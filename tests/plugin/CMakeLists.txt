# A framework's project: a program and a plug-in that it loads, against the installed package.
cmake_minimum_required(VERSION 3.22)
project(host LANGUAGES CXX)
find_package(stridemesh REQUIRED)

add_library(plugin MODULE plugin.cpp)
target_link_libraries(plugin PRIVATE stridemesh::stridemesh)

add_executable(host host.cpp)
target_link_libraries(host PRIVATE stridemesh::stridemesh ${CMAKE_DL_LIBS})
target_compile_definitions(host PRIVATE PACKAGE_VERSION="${stridemesh_VERSION}")
