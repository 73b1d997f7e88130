file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
stridemesh_add_layer(io ${sources})
target_link_libraries(stridemesh_io PUBLIC stridemesh_dist)

# No tensor data passes through this code, so a quick build is worth more than -O3.
list(FILTER sources INCLUDE REGEX "/io/format/[^/]+$")
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)
