# A project of its own: cmake -S examples/testing -B build-testing -DCMAKE_PREFIX_PATH=DIR
cmake_minimum_required(VERSION 3.22)
project(testing_example LANGUAGES CXX)

find_package(stridemesh 0.1 REQUIRED COMPONENTS testing)

add_executable(example_tests example_test.cpp)
target_link_libraries(example_tests PRIVATE stridemesh::testing)

enable_testing()
stridemesh_add_test(NAME example TARGET example_tests THREADS RANKS 2 4)
