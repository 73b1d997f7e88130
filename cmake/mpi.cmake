# Sets STRIDEMESH_LINKS_MPI. See Note [Linking or loading MPI] in dist/transport/mpi_library.h.

set(STRIDEMESH_LINK_MPI ON CACHE STRING "Link MPI: ON, AUTO (where found), or OFF to load it at first use")
set_property(CACHE STRIDEMESH_LINK_MPI PROPERTY STRINGS ON AUTO OFF)
set(STRIDEMESH_MPI_HEADERS "" CACHE STRING "Where MPI is not linked: the folder of mpi.h for each ABI to support")

set(STRIDEMESH_LINKS_MPI OFF)
string(TOUPPER "${STRIDEMESH_LINK_MPI}" mpi_wanted)
if(mpi_wanted STREQUAL "AUTO")
  find_package(MPI COMPONENTS CXX)
  set(STRIDEMESH_LINKS_MPI ${MPI_FOUND})
elseif(mpi_wanted)
  find_package(MPI REQUIRED COMPONENTS CXX)
  set(STRIDEMESH_LINKS_MPI ON)
endif()
if(NOT STRIDEMESH_LINKS_MPI AND (STRIDEMESH_BUILD_TESTS OR STRIDEMESH_INSTALL))
  message(FATAL_ERROR "The tests and the CMake package link MPI, but this build does not. Set "
                      "STRIDEMESH_LINK_MPI=ON, or turn STRIDEMESH_BUILD_TESTS and STRIDEMESH_INSTALL off.")
endif()

# Leaves out the C++ bindings, which MPI 3 has dropped.
set(STRIDEMESH_MPI_DEFINITIONS OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)

# What is compiled against mpi.h, whether MPI is linked or loaded.
set(STRIDEMESH_MPI_SOURCES mpi_communicator.cpp mpi_session.cpp mpi_start.cpp)
list(TRANSFORM STRIDEMESH_MPI_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/dist/transport/)

# stridemesh_add_mpi_module(<library> <folder of mpi.h>) defines the module that <library> loads for
# that MPI's ABI, and adds it to the library's property MPI_MODULES. It needs only the headers.
function(stridemesh_add_mpi_module library headers)
  file(STRINGS ${headers}/mpi.h is_open_mpi REGEX "^#define OPEN_MPI ")
  set(module stridemesh_mpich)
  if(is_open_mpi)
    set(module stridemesh_openmpi)
  endif()
  add_library(${module} MODULE ${STRIDEMESH_MPI_SOURCES})
  target_include_directories(${module} SYSTEM PRIVATE ${headers})
  target_compile_definitions(${module} PRIVATE ${STRIDEMESH_MPI_DEFINITIONS})
  target_link_libraries(${module} PRIVATE ${library})
  set_target_properties(${module} PROPERTIES INSTALL_RPATH $ORIGIN)
  stridemesh_enable_warnings(${module})
  set_property(TARGET ${library} APPEND PROPERTY MPI_MODULES ${module})
endfunction()
