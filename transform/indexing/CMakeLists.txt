target_sources(stridemesh_transform PRIVATE dense_ops.cpp keys.cpp masks.cpp rows.cpp)
