file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
# transport/CMakeLists.txt chooses among these.
list(FILTER sources EXCLUDE REGEX "/(nccl_[a-z_]+|ucx_(library|stub|worker))\\.cpp$")
list(FILTER sources EXCLUDE REGEX "/mpi_(communicator|linked|loader|session|start)\\.cpp$")
stridemesh_add_layer(dist ${sources})
target_link_libraries(stridemesh_dist PRIVATE Threads::Threads)

add_subdirectory(transport)
