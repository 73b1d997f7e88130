target_sources(stridemesh_dist PRIVATE differences.cpp)
