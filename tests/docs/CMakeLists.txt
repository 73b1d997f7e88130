add_test(NAME docs COMMAND ${Python_EXECUTABLE} -B -m pytest --quiet ${CMAKE_CURRENT_SOURCE_DIR})
set(environment STRIDEMESH_BUILD_DIR=${PROJECT_BINARY_DIR} STRIDEMESH_CMAKE=${CMAKE_COMMAND})
set_tests_properties(docs PROPERTIES ENVIRONMENT "${environment}" LABELS python)
