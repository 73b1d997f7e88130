# The toolchain of arm.sh, which unpacks Debian's arm64 packages in CMAKE_FIND_ROOT_PATH.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
foreach(kind INCLUDE LIBRARY PACKAGE)
  set(CMAKE_FIND_ROOT_PATH_MODE_${kind} ONLY)
endforeach()

# Only an installation would make the links by which CMake finds these.
set(libraries ${CMAKE_FIND_ROOT_PATH}/usr/lib/aarch64-linux-gnu)
set(ZLIB_LIBRARY ${CMAKE_FIND_ROOT_PATH}/lib/aarch64-linux-gnu/libz.so.1 CACHE FILEPATH "")
set(STRIDEMESH_OPENBLAS_LIBRARY ${libraries}/openblas-pthread/libopenblas.so.0 CACHE FILEPATH "")

# MPI is linked but never run, so the libraries that it needs in turn are left out.
set(MPI_SKIP_COMPILER_WRAPPER ON) # The wrapper and pkg-config know only the host's MPI.
set(CMAKE_DISABLE_FIND_PACKAGE_PkgConfig ON)
set(MPI_CXX_SKIP_MPICXX ON CACHE BOOL "")
set(MPI_CXX_HEADER_DIR ${CMAKE_FIND_ROOT_PATH}/usr/include/aarch64-linux-gnu/mpich CACHE PATH "")
set(MPI_CXX_LIB_NAMES mpich CACHE STRING "")
set(MPI_mpich_LIBRARY ${libraries}/libmpich.so CACHE FILEPATH "")
set(CMAKE_EXE_LINKER_FLAGS_INIT -Wl,--allow-shlib-undefined)
