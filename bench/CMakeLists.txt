# The benchmark is in Python, beside its peers, but for the costs of ops in C++.
if(NOT STRIDEMESH_BUILD_PYTHON OR NOT TARGET stridemesh_command)
  message(FATAL_ERROR "STRIDEMESH_BUILD_BENCH needs the Python module and the command")
endif()

add_executable(op_costs op_costs.cpp)
target_link_libraries(op_costs PRIVATE stridemesh)
stridemesh_enable_warnings(op_costs)

add_custom_target(bench DEPENDS op_costs stridemesh_command stridemesh_python)

if(STRIDEMESH_BUILD_TESTS)
  add_test(NAME bench COMMAND ${Python_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/main.py
                              --build ${PROJECT_BINARY_DIR} --quick --layouts 4)
  set_tests_properties(bench PROPERTIES ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python
                                        LABELS python PROCESSORS 2)
endif()
