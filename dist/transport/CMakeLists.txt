if(STRIDEMESH_HAS_NCCL)
  target_sources(stridemesh_dist PRIVATE nccl_calls.cpp nccl_communicator.cpp nccl_notices.cpp
                                         nccl_session.cpp)
  target_link_libraries(stridemesh_dist PRIVATE NCCL::nccl CUDA::cudart_static)
else()
  target_sources(stridemesh_dist PRIVATE nccl_stub.cpp)
endif()
