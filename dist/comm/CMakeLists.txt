target_sources(
  stridemesh_dist
  PRIVATE control.cpp
          deadline.cpp
          fingerprint.cpp
          host_staged.cpp
          interrupt.cpp
          mpi_communicator.cpp
          mpi_launcher.cpp
          mpi_session.cpp
          mpi_world.cpp
          peer_news.cpp
          roster.cpp
          supervisor.cpp
          thread_communicator.cpp)
target_link_libraries(stridemesh_dist PRIVATE MPI::MPI_CXX)
target_compile_definitions(stridemesh_dist PRIVATE ${STRIDEMESH_MPI_DEFINITIONS})

if(STRIDEMESH_HAS_NCCL)
  target_sources(stridemesh_dist PRIVATE nccl_calls.cpp nccl_communicator.cpp nccl_notices.cpp
                                         nccl_session.cpp)
  target_link_libraries(stridemesh_dist PRIVATE NCCL::nccl CUDA::cudart_static)
else()
  target_sources(stridemesh_dist PRIVATE nccl_stub.cpp)
endif()
