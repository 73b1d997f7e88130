# The examples in the headers' comments, as one program.
if(NOT STRIDEMESH_TEST_PYTHON)
  return()
endif()

list(TRANSFORM STRIDEMESH_LAYERS REPLACE ".+" "${PROJECT_SOURCE_DIR}/\\0/*.h" OUTPUT_VARIABLE patterns)
file(GLOB_RECURSE headers ${patterns})
add_custom_command(
  OUTPUT examples.inc
  COMMAND ${STRIDEMESH_TEST_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/extract.py examples.inc ${headers}
  DEPENDS extract.py ${headers}
  COMMENT "Extracting the examples of the headers")

add_executable(header_examples main.cpp examples.inc)
target_include_directories(header_examples PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(header_examples PRIVATE stridemesh)
stridemesh_enable_warnings(header_examples)
target_compile_options(header_examples PRIVATE -O0 -UNDEBUG)
# clang-tidy may run before examples.inc exists.
set_target_properties(header_examples PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
add_test(NAME header_examples COMMAND header_examples)
