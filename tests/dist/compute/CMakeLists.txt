target_sources(dist_tests PRIVATE autograd_test.cpp definitions_test.cpp user_ops_test.cpp)
target_sources(dist_tests PRIVATE derived_ops_test.cpp)
target_sources(dist_tests PRIVATE cases_test.cpp elementwise_test.cpp grads_test.cpp operands.cpp
                                  reductions_test.cpp train_test.cpp user_kernels_test.cpp)
