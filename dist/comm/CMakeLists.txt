target_sources(stridemesh_dist PRIVATE host_staged.cpp nccl_stub.cpp)

target_sources(stridemesh_dist PRIVATE control.cpp deadline.cpp mpi_communicator.cpp
                                       mpi_session.cpp thread_communicator.cpp)
target_link_libraries(stridemesh_dist PRIVATE MPI::MPI_CXX)
target_compile_definitions(stridemesh_dist PRIVATE ${STRIDEMESH_MPI_DEFINITIONS})
