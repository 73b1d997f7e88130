find_package(GTest REQUIRED CONFIG)

add_subdirectory(support)

# Few binaries keep links quick. Each folder adds its sources to one of them.
add_executable(local_tests)
target_link_libraries(local_tests PRIVATE test_support GTest::gtest_main)
target_include_directories(local_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
stridemesh_enable_warnings(local_tests)
add_test(NAME local COMMAND local_tests)
