target_sources(local_tests PRIVATE backend_test.cpp geometry_test.cpp tensor_test.cpp views_test.cpp)
