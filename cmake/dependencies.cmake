find_package(Boost 1.74 REQUIRED CONFIG)
find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(hwy REQUIRED CONFIG)
find_package(MPI REQUIRED COMPONENTS CXX)

# Leaves out the C++ bindings, which MPI 3 has dropped.
set(STRIDEMESH_MPI_DEFINITIONS OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
