target_sources(local_tests PRIVATE
  builtins_test.cpp planning_test.cpp registry_test.cpp small_float_test.cpp strided.cpp)
