list(APPEND CMAKE_MODULE_PATH ${CMAKE_CURRENT_LIST_DIR})

set(STRIDEMESH_BOOST_VERSION 1.81)
# The scripts unpack a newer Boost there when the system's is too old.
find_package(Boost ${STRIDEMESH_BOOST_VERSION} REQUIRED CONFIG
             HINTS ${PROJECT_SOURCE_DIR}/build-boost/usr)
find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(hwy REQUIRED CONFIG)
find_package(ZLIB REQUIRED)
# It is not linked: the first matmul loads it.
find_library(STRIDEMESH_OPENBLAS_LIBRARY
  NAMES libopenblas.so.0 libopenblas${CMAKE_SHARED_LIBRARY_SUFFIX} NAMES_PER_DIR REQUIRED
  DOC "OpenBLAS, as a shared library")
# Nor is this: the first job that crosses hosts without MPI loads it.
find_package(UCX 1.13)
