target_sources(dist_tests PRIVATE failing_test.cpp matchers_test.cpp)

stridemesh_add_python_test(testing.failures failures_test.py)
