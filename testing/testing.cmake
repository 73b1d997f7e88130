# Defines stridemesh::testing and stridemesh_add_test(). The kit is installed as source and built
# with the project that uses it, since two versions of GoogleTest cannot be linked together.

if(NOT TARGET stridemesh::testing)
  add_library(
    stridemesh_testing STATIC EXCLUDE_FROM_ALL
    ${CMAKE_CURRENT_LIST_DIR}/mpi_listener.cpp ${CMAKE_CURRENT_LIST_DIR}/main.cpp
    ${CMAKE_CURRENT_LIST_DIR}/matchers.cpp ${CMAKE_CURRENT_LIST_DIR}/mpi_ranks.cpp)
  add_library(stridemesh::testing ALIAS stridemesh_testing)
  target_link_libraries(stridemesh_testing PUBLIC stridemesh::stridemesh GTest::gmock)
  target_compile_definitions(stridemesh_testing PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
  set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/main.cpp
                              PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endif()

# stridemesh_add_test(NAME <name> TARGET <target> [THREADS] [RANKS <count>...]
#                     [ARGS <argument>...] [PROPERTIES <name> <value>...])
#
# Adds the test <name>.threads, and <name>.mpi.<count> for each count of ranks.
function(stridemesh_add_test)
  cmake_parse_arguments(PARSE_ARGV 0 test THREADS "NAME;TARGET" "RANKS;ARGS;PROPERTIES")
  if(NOT test_NAME OR NOT test_TARGET OR NOT (test_THREADS OR test_RANKS)
     OR DEFINED test_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "stridemesh_add_test needs NAME, TARGET, and THREADS or RANKS, "
                        "but got: ${ARGV}")
  endif()

  set(names)
  if(test_THREADS)
    add_test(NAME ${test_NAME}.threads COMMAND ${test_TARGET} ${test_ARGS})
    list(APPEND names ${test_NAME}.threads)
  endif()
  foreach(ranks IN LISTS test_RANKS)
    if(NOT ranks MATCHES "^[1-9][0-9]*$")
      message(FATAL_ERROR "stridemesh_add_test: '${ranks}' is not a number of ranks")
    endif()
    if(TARGET stridemesh::command)
      set(launcher $<TARGET_FILE:stridemesh::command> launch -n ${ranks} --)
    else()
      set(launcher ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks} ${MPIEXEC_PREFLAGS})
    endif()
    set(name ${test_NAME}.mpi.${ranks})
    add_test(NAME ${name} COMMAND ${launcher} $<TARGET_FILE:${test_TARGET}> ${test_ARGS})
    # Open MPI never frees much of what it allocates, so leaks are looked for on threads alone.
    set_tests_properties(
      ${name} PROPERTIES PROCESSORS ${ranks} ENVIRONMENT_MODIFICATION
                         ASAN_OPTIONS=string_append::detect_leaks=0)
    list(APPEND names ${name})
  endforeach()
  set_tests_properties(
    ${names} PROPERTIES SKIP_REGULAR_EXPRESSION
                        "skipped: there is no GPU|(^|[^0-9])0 passed, 0 failed, [1-9]" ${test_PROPERTIES})
endfunction()
