# An op needs only its source file.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
stridemesh_add_layer(transform ${sources})
