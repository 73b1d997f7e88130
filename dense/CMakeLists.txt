stridemesh_add_layer(
  dense
  allocator.cpp
  dense_tensor.cpp
  device.cpp
  differentiable.cpp
  dims.cpp
  dtype.cpp
  fork.cpp
  geometry.cpp
  geometry_views.cpp
  host_backend.cpp
  in_flight.cpp
  index.cpp
  interrupt.cpp
  load_library.cpp
  lod.cpp
  parse.cpp
  scalar.cpp
  storage.cpp
  text.cpp
  text_table.cpp
  trace.cpp
  trace_file.cpp
  views.cpp)
target_link_libraries(stridemesh_dense PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

add_subdirectory(cuda)
