target_sources(stridemesh_dense PRIVATE stub.cpp)
