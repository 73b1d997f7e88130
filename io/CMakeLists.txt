file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/boost_json\\.cpp$")
stridemesh_add_layer(io ${sources})
target_link_libraries(stridemesh_io PRIVATE ZLIB::ZLIB)

# This code is seldom where the time goes, so a quick build is worth more than -O3.
list(FILTER sources INCLUDE REGEX "/io/(convert\\.cpp|(format|foreign)/[^/]+)$")
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)

# The library hides Boost.JSON, so the command links this object too.
stridemesh_add_layer(boost_json boost_json.cpp)
stridemesh_favour_build_time(stridemesh_boost_json)
