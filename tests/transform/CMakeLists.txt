target_sources(local_tests PRIVATE copy_test.cpp indexing_test.cpp prepare_data_test.cpp)
