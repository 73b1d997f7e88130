set(pytest ${Python_EXECUTABLE} -B -m pytest --quiet)
set(here ${CMAKE_CURRENT_SOURCE_DIR})

add_library(test_plugin MODULE ../plugin/plugin.cpp)
target_link_libraries(test_plugin PRIVATE stridemesh)
stridemesh_enable_warnings(test_plugin)
stridemesh_favour_build_time(test_plugin)

add_custom_target(tested_examples ALL)
add_dependencies(tested_examples llama)

add_test(NAME python COMMAND ${pytest} ${here} --ignore-glob=${here}/test_torch_*
                             --ignore=${here}/test_wheel.py --ignore=${here}/test_weight_sync.py)
add_test(NAME python.wheel COMMAND ${pytest} ${here}/test_wheel.py)
add_test(NAME python.weight_sync COMMAND ${pytest} ${here}/test_weight_sync.py)
set(tests python python.wheel python.weight_sync)

file(GLOB torch_tests CONFIGURE_DEPENDS test_torch_*.py)
if(torch_tests)
  add_test(NAME python.torch COMMAND ${pytest} ${torch_tests})
  set_tests_properties(python.torch PROPERTIES SKIP_RETURN_CODE 5) # pytest collected nothing.
  list(APPEND tests python.torch)
endif()

set(environment
    PYTHONPATH=${PROJECT_BINARY_DIR}/python
    STRIDEMESH_BUILD_DIR=${PROJECT_BINARY_DIR}
    STRIDEMESH_COMMAND=$<TARGET_FILE:stridemesh_command>)
set_tests_properties(${tests} PROPERTIES ENVIRONMENT "${environment}" LABELS python)
