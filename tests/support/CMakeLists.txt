add_library(test_support STATIC test_device.cpp)
target_link_libraries(test_support PUBLIC stridemesh_headers GTest::gmock)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
stridemesh_enable_warnings(test_support)
