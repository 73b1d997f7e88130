stridemesh_add_layer(dist context.cpp)
target_link_libraries(stridemesh_dist PUBLIC stridemesh_transform PRIVATE Threads::Threads)

add_subdirectory(comm)
