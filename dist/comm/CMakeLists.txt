target_sources(stridemesh_dist PRIVATE host_staged.cpp nccl_stub.cpp)
