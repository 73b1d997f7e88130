stridemesh_add_layer(transform accumulate.cpp call_kernel.cpp cat.cpp copy.cpp creation.cpp
                     footprint.cpp generate.cpp overlap_grads.cpp prepare_data.cpp)
target_link_libraries(stridemesh_transform PUBLIC stridemesh_kernels)

add_subdirectory(compute)
add_subdirectory(io)
add_subdirectory(indexing)
