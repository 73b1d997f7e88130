# Sets STRIDEMESH_HAS_CUDA and STRIDEMESH_HAS_NCCL, and defines CUDA::cudart_static and NCCL::nccl.

set(STRIDEMESH_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO (where found), ON or OFF")
set_property(CACHE STRIDEMESH_CUDA PROPERTY STRINGS AUTO ON OFF)
string(TOUPPER "${STRIDEMESH_CUDA}" cuda_wanted)
if(NOT cuda_wanted MATCHES "^(AUTO|ON|OFF|TRUE|FALSE|YES|NO|1|0)$")
  message(FATAL_ERROR "STRIDEMESH_CUDA must be AUTO, ON or OFF, but it is '${STRIDEMESH_CUDA}'")
endif()

set(STRIDEMESH_HAS_CUDA OFF)
set(STRIDEMESH_HAS_NCCL OFF)
if(NOT cuda_wanted)
  return()
endif()

# nvcc takes C++20 from CUDA 12 on.
find_package(CUDAToolkit 12.0 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  if(NOT cuda_wanted STREQUAL "AUTO")
    message(FATAL_ERROR "STRIDEMESH_CUDA is ON, but no CUDA toolkit of version 12 or later was "
                        "found. Put nvcc on the PATH, or set CUDAToolkit_ROOT.")
  endif()
  message(STATUS "CUDA: not found")
  return()
endif()

# The cache is shared with a parent project, whose own CUDA code these defaults must not reach.
macro(stridemesh_default name type help)
  if(PROJECT_IS_TOP_LEVEL)
    set(${name} ${ARGN} CACHE ${type} "${help}")
  else()
    set(${name} ${ARGN})
  endif()
endmacro()

# A build may move to another machine, so it has code for sm_80 and sm_90 and PTX for later GPUs,
# beside the code for this machine's own.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capabilities ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]\n" architectures "${capabilities}")
  list(TRANSFORM architectures REPLACE "\\.([0-9])\n" "\\1-real")
  list(PREPEND architectures 80-real 90-real 90-virtual)
  list(REMOVE_DUPLICATES architectures)
  stridemesh_default(CMAKE_CUDA_ARCHITECTURES STRING "The GPUs to build for" ${architectures})
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  stridemesh_default(CMAKE_CUDA_COMPILER FILEPATH "The CUDA compiler" ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
if(CMAKE_CXX_COMPILER_LAUNCHER AND NOT DEFINED CMAKE_CUDA_COMPILER_LAUNCHER)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()
enable_language(CUDA)
set(STRIDEMESH_HAS_CUDA ON)

find_package(NCCL 2.18 QUIET)
set(STRIDEMESH_HAS_NCCL ${NCCL_FOUND})
message(STATUS "CUDA: ${CUDAToolkit_VERSION}, for architectures ${CMAKE_CUDA_ARCHITECTURES}")
if(NCCL_FOUND)
  message(STATUS "NCCL: ${NCCL_VERSION}")
else()
  message(STATUS "NCCL: not found (set NCCL_ROOT), so GPU tensors will travel over MPI")
endif()
