target_sources(stridemesh_dist PRIVATE dist_ops.cpp ragged.cpp read.cpp requests.cpp
                                      rounds.cpp route.cpp write.cpp)
