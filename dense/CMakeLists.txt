stridemesh_add_layer(
  dense
  allocator.cpp
  dense_tensor.cpp
  device.cpp
  dims.cpp
  dtype.cpp
  fork.cpp
  geometry.cpp
  geometry_views.cpp
  host_backend.cpp
  in_flight.cpp
  index.cpp
  lod.cpp
  scalar.cpp
  storage.cpp
  trace.cpp
  views.cpp)
target_link_libraries(stridemesh_dense PUBLIC Boost::headers PRIVATE Threads::Threads)

add_subdirectory(cuda)
add_subdirectory(format)
