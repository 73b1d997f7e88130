target_sources(local_tests PRIVATE geometry_test.cpp tensor_test.cpp views_test.cpp)
