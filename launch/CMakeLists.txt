stridemesh_add_layer(launch mpi_init.cpp run_threads.cpp startup.cpp)
target_link_libraries(stridemesh_launch PRIVATE MPI::MPI_CXX OpenMP::OpenMP_CXX Threads::Threads)
target_compile_definitions(stridemesh_launch PRIVATE ${STRIDEMESH_MPI_DEFINITIONS})
