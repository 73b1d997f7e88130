if(STRIDEMESH_HAS_CUDA)
  target_sources(stridemesh_dense PRIVATE backend.cpp device_pool.cpp runtime.cpp)
  # The static runtime loads the driver only when it is called, so programs start without one.
  target_link_libraries(stridemesh_dense PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
else()
  target_sources(stridemesh_dense PRIVATE stub.cpp)
endif()
