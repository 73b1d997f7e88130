# An op needs only its source file.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/ops/derived/[^/]*$")
stridemesh_add_layer(transform ${sources})

# These only call other ops, so they gain nothing from a slow compile.
file(GLOB derived CONFIGURE_DEPENDS ops/derived/*.cpp)
stridemesh_add_layer(derived_ops ${derived})
stridemesh_favour_build_time(stridemesh_derived_ops)
