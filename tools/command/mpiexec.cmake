# Points MPIEXEC_EXECUTABLE at the launcher of the MPI library that is linked. FindMPI looks for the
# two apart, and another MPI's launcher starts ranks that never meet.
function(stridemesh_match_mpiexec)
  if(CMAKE_CROSSCOMPILING)
    return()
  endif()
  set(MPI_DETERMINE_LIBRARY_VERSION ON)
  find_package(MPI REQUIRED QUIET COMPONENTS CXX)
  if(NOT MPI_CXX_LIBRARY_VERSION_STRING MATCHES "^(Open MPI|MPICH)[^0-9]*([0-9.]+)")
    return()
  endif()
  set(library "${CMAKE_MATCH_1} ${CMAKE_MATCH_2}")
  string(REPLACE "." "\\." version ${CMAKE_MATCH_2})
  if(CMAKE_MATCH_1 STREQUAL "MPICH")
    set(suffix .mpich)
    set(signature "HYDRA.*Version: *${version}")
  else()
    set(suffix .openmpi)
    set(signature "Open ?(MPI|RTE)\\) ${version}")
  endif()

  # Debian's plain names follow the system's choice of MPI, which may change after the build.
  get_filename_component(folder "${MPI_CXX_COMPILER}" DIRECTORY)
  foreach(candidate ${MPIEXEC_EXECUTABLE}${suffix} ${MPIEXEC_EXECUTABLE} ${folder}/mpiexec${suffix}
                    ${folder}/mpiexec)
    execute_process(COMMAND ${candidate} --version OUTPUT_VARIABLE report ERROR_QUIET TIMEOUT 60)
    if(report MATCHES "${signature}")
      set(MPIEXEC_EXECUTABLE ${candidate} CACHE FILEPATH "Executable for running MPI programs." FORCE)
      return()
    endif()
  endforeach()
  message(WARNING "${MPIEXEC_EXECUTABLE} does not seem to be the launcher of ${library}, which "
                  "`stridemesh launch` needs; name that with -DMPIEXEC_EXECUTABLE")
endfunction()
