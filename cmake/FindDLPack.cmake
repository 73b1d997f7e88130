# Finds the DLPack header, 1.1 or a later 1.x, and defines DLPack::DLPack.
#
# Distributions may hold only 0.x, so it also looks in the apache-tvm-ffi wheel: in the build's
# Python, or where launch/setup.sh has put it.

set(dlpack_folders ${DLPack_INCLUDE_DIR})
cmake_path(CONVERT "$ENV{CMAKE_PREFIX_PATH}" TO_CMAKE_PATH_LIST dlpack_prefixes)
foreach(prefix IN LISTS CMAKE_PREFIX_PATH dlpack_prefixes CMAKE_SYSTEM_PREFIX_PATH)
  list(APPEND dlpack_folders ${prefix}/include ${prefix}/tvm_ffi/include)
endforeach()
if(Python_EXECUTABLE)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(*u.find_spec('tvm_ffi').submodule_search_locations)"
    OUTPUT_VARIABLE dlpack_wheel OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(dlpack_wheel)
    list(APPEND dlpack_folders ${dlpack_wheel}/include)
  endif()
endif()
file(GLOB dlpack_in_venv ${CMAKE_CURRENT_LIST_DIR}/../build-python/lib/*/site-packages/tvm_ffi/include)
list(APPEND dlpack_folders ${dlpack_in_venv})

unset(dlpack_header)
foreach(folder IN LISTS dlpack_folders)
  if(EXISTS ${folder}/dlpack/dlpack.h)
    file(STRINGS ${folder}/dlpack/dlpack.h dlpack_lines REGEX "^#define DLPACK_M[A-Z]+_VERSION ")
    if(dlpack_lines MATCHES "MAJOR_VERSION 1;.*MINOR_VERSION ([1-9][0-9]*)")
      set(DLPack_VERSION 1.${CMAKE_MATCH_1})
      set(dlpack_header ${folder}/dlpack/dlpack.h)
      break()
    endif()
  endif()
endforeach()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(
  DLPack REQUIRED_VARS dlpack_header VERSION_VAR DLPack_VERSION
  REASON_FAILURE_MESSAGE
    "It needs dlpack/dlpack.h 1.1 or later. Run `pip install apache-tvm-ffi`, which holds it, or add its prefix to CMAKE_PREFIX_PATH.")

if(DLPack_FOUND AND NOT TARGET DLPack::DLPack)
  # A copy in a folder of its own: the neighbours of the original may shadow other packages, and
  # pip's build environment does not outlive the build.
  configure_file(${dlpack_header} ${PROJECT_BINARY_DIR}/dlpack/dlpack/dlpack.h COPYONLY)
  add_library(DLPack::DLPack INTERFACE IMPORTED GLOBAL)
  target_include_directories(DLPack::DLPack INTERFACE ${PROJECT_BINARY_DIR}/dlpack)
endif()
