target_sources(dist_tests PRIVATE comm/communicator_test.cpp)
target_sources(dist_tests PRIVATE comm/device_checks.cpp comm/device_test.cpp)
