stridemesh_add_layer(transform copy.cpp creation.cpp prepare_data.cpp)
target_link_libraries(stridemesh_transform PUBLIC stridemesh_kernels)

add_subdirectory(io)
