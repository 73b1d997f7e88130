target_sources(stridemesh_kernels PRIVATE kernels.cpp)
