# The benchmark is in Python, beside its peers, but for the costs of ops and a transfer's limit.
if(NOT STRIDEMESH_BUILD_PYTHON OR NOT TARGET stridemesh_command)
  message(FATAL_ERROR "STRIDEMESH_BUILD_BENCH needs the Python module and the command")
endif()

add_executable(op_costs op_costs.cpp)
target_link_libraries(op_costs PRIVATE stridemesh)
stridemesh_enable_warnings(op_costs)

add_library(limit MODULE limit.cpp)
target_compile_features(limit PRIVATE cxx_std_20)
set_target_properties(limit PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
                                       CXX_VISIBILITY_PRESET default)
stridemesh_enable_warnings(limit)

add_custom_target(bench DEPENDS limit llama op_costs stridemesh_command stridemesh_python)

if(NOT STRIDEMESH_BUILD_TESTS) # They build it too.
  add_subdirectory(../examples/block_cyclic block_cyclic)
endif()
if(TARGET block_cyclic)
  add_dependencies(bench block_cyclic)
endif()

if(STRIDEMESH_BUILD_TESTS)
  add_test(NAME bench COMMAND ${Python_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/main.py
                              --build ${PROJECT_BINARY_DIR} --quick --layouts 4)
  set_tests_properties(bench PROPERTIES ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python
                                        LABELS python PROCESSORS 2)
endif()
