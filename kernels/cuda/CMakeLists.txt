target_sources(stridemesh_kernels PRIVATE stub.cpp)
