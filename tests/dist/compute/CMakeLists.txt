target_sources(dist_tests PRIVATE cases_test.cpp elementwise_test.cpp grads_test.cpp operands.cpp
                                  reductions_test.cpp train_test.cpp user_kernels_test.cpp)
target_compile_definitions(dist_tests PRIVATE STRIDEMESH_README="${PROJECT_SOURCE_DIR}/README.md")
