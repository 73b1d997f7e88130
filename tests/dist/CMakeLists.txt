target_sources(dist_tests PRIVATE comm/communicator_test.cpp)
