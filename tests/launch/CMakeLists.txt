target_sources(dist_tests PRIVATE startup_test.cpp)
