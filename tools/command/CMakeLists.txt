find_package(CLI11 REQUIRED CONFIG)
set(mpirun mpiexec)
if(STRIDEMESH_LINKS_MPI)
  include(mpiexec.cmake)
  stridemesh_match_mpiexec()
  set(mpirun ${MPIEXEC_EXECUTABLE})
endif()

# All but main(), so that tests can reach it.
add_library(
  stridemesh_subcommands STATIC
  convert.cpp
  inspect.cpp
  job.cpp
  model.cpp
  mpi_exec.cpp
  plan.cpp
  plan_model.cpp
  progress_line.cpp
  reference.cpp
  reference_views.cpp
  run.cpp
  run_check.cpp
  run_files.cpp
  start.cpp
  text.cpp
  verify.cpp
  view_chain.cpp
  view_parser.cpp)
add_subdirectory(../verify verify)
target_link_libraries(stridemesh_subcommands PUBLIC stridemesh)
target_sources(stridemesh_subcommands PRIVATE $<TARGET_OBJECTS:stridemesh_boost_json>)
set_source_files_properties(
  mpi_exec.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_DEFINITIONS STRIDEMESH_MPIRUN="${mpirun}")

add_executable(stridemesh_command main.cpp)
add_executable(stridemesh::command ALIAS stridemesh_command)
set_target_properties(stridemesh_command PROPERTIES OUTPUT_NAME stridemesh EXPORT_NAME command
                                                    INSTALL_RPATH_USE_LINK_PATH ON)
target_link_libraries(stridemesh_command PRIVATE stridemesh_subcommands CLI11::CLI11)

foreach(target stridemesh_subcommands stridemesh_command)
  stridemesh_enable_warnings(${target})
  stridemesh_favour_build_time(${target})
endforeach()
# CLI11 is most of the command's build time, and none of its run time.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
