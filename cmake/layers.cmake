# From the bottom up. A layer may include only itself and the ones before it.
set(STRIDEMESH_LAYERS dense kernels transform dist io launch)

# Links give the headers their installed spelling, <stridemesh/dense/...>, in the build tree.
set(STRIDEMESH_INCLUDE_DIR ${PROJECT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${STRIDEMESH_INCLUDE_DIR}/stridemesh)
foreach(entry IN LISTS STRIDEMESH_LAYERS ITEMS testing tools stridemesh.h)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${entry} ${STRIDEMESH_INCLUDE_DIR}/stridemesh/${entry}
       SYMBOLIC)
endforeach()

function(stridemesh_enable_warnings target)
  set(flags -Wall -Wextra -Wshadow $<$<BOOL:${STRIDEMESH_WERROR}>:-Werror>)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
endfunction()

# stridemesh_add_layer(<layer> <source>...) defines the library stridemesh_<layer>.
function(stridemesh_add_layer layer)
  set(target stridemesh_${layer})
  add_library(${target} STATIC ${ARGN})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${layer} POSITION_INDEPENDENT_CODE ON)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${STRIDEMESH_INCLUDE_DIR}>)
  # Without it g++ inlines no public function in position-independent code.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-semantic-interposition>)
  stridemesh_enable_warnings(${target})
endfunction()

# For code whose speed does not matter: -O1 compiles much sooner than -O3.
function(stridemesh_favour_build_time target)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release,RelWithDebInfo>:-O1>)
endfunction()
