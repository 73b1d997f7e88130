target_sources(stridemesh_transform PRIVATE dense_ops.cpp element_call.cpp shapes.cpp)
