target_sources(local_tests PRIVATE backend_test.cpp geometry_test.cpp tensor_test.cpp views_test.cpp)
target_link_libraries(local_tests PRIVATE stridemesh_subcommands) # For the reference of views.
target_sources(local_tests PRIVATE fork_test.cpp)
target_sources(local_tests PRIVATE block_pool_test.cpp)
target_sources(local_tests PRIVATE parse_test.cpp)

find_package(DLPack)
if(DLPack_FOUND)
  target_sources(local_tests PRIVATE dlpack_test.cpp)
  target_link_libraries(local_tests PRIVATE DLPack::DLPack)
endif()
