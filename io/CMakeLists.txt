file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/boost_json\\.cpp$")
stridemesh_add_layer(io ${sources})
target_link_libraries(stridemesh_io PRIVATE ZLIB::ZLIB)
stridemesh_allow_small_vector_moves(stridemesh_io)

# The library hides Boost.JSON, so the command links this object too.
stridemesh_add_layer(boost_json boost_json.cpp)
stridemesh_favour_build_time(stridemesh_boost_json)
