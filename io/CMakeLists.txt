file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/boost_json\\.cpp$")
stridemesh_add_layer(io ${sources})

# No tensor data passes through this code, so a quick build is worth more than -O3.
list(FILTER sources INCLUDE REGEX "/io/format/[^/]+$")
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)

# The library hides Boost.JSON, so the command links this object too.
stridemesh_add_layer(boost_json boost_json.cpp)
stridemesh_favour_build_time(stridemesh_boost_json)
