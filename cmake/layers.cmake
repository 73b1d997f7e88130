# From the bottom up. A layer may include only itself and the ones before it.
set(STRIDEMESH_LAYERS dense kernels transform dist io launch)

# Links give the headers their installed spelling, <stridemesh/dense/...>, in the build tree.
set(STRIDEMESH_INCLUDE_DIR ${PROJECT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${STRIDEMESH_INCLUDE_DIR}/stridemesh)
foreach(entry IN LISTS STRIDEMESH_LAYERS ITEMS testing tools stridemesh.h)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${entry} ${STRIDEMESH_INCLUDE_DIR}/stridemesh/${entry}
       SYMBOLIC)
endforeach()
configure_file(cmake/version.h.in ${STRIDEMESH_INCLUDE_DIR}/stridemesh/version.h)

add_library(stridemesh_headers INTERFACE)
target_compile_features(stridemesh_headers INTERFACE cxx_std_20)
target_include_directories(stridemesh_headers INTERFACE ${STRIDEMESH_INCLUDE_DIR})
target_link_libraries(stridemesh_headers INTERFACE Boost::headers)

# Every object of the library, with what it links. An archive would drop the ones that only register
# an op. The emulator has its own kernels in place of nvcc's, so it takes the host's objects alone.
# The layers' objects are those without the code that reaches MPI.
add_library(stridemesh_layer_objects INTERFACE)
add_library(stridemesh_host_objects INTERFACE)
target_link_libraries(stridemesh_host_objects INTERFACE stridemesh_layer_objects)
add_library(stridemesh_objects INTERFACE)
target_link_libraries(stridemesh_objects INTERFACE stridemesh_host_objects)

# A call into a shared library then takes one jump, not two.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fno-plt>)
# RUNPATH, unlike RPATH, lets LD_LIBRARY_PATH choose another build of the library.
add_link_options(LINKER:--enable-new-dtags)

function(stridemesh_enable_warnings target)
  set(flags -Wall -Wextra -Wshadow $<$<BOOL:${STRIDEMESH_WERROR}>:-Werror>)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
endfunction()

# stridemesh_add_objects(<target> <collection> <source>...) defines an object library, and adds it
# to one of the collections above.
function(stridemesh_add_objects target collection)
  add_library(${target} OBJECT ${ARGN})
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_link_libraries(${target} PUBLIC stridemesh_headers)
  target_sources(${collection} INTERFACE $<TARGET_OBJECTS:${target}>)
  target_link_libraries(${collection} INTERFACE ${target})
  # Without it g++ inlines no public function in position-independent code.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-semantic-interposition>)
  stridemesh_enable_warnings(${target})
endfunction()

# stridemesh_add_layer(<layer> <source>...) defines the object library stridemesh_<layer>.
function(stridemesh_add_layer layer)
  stridemesh_add_objects(stridemesh_${layer} stridemesh_layer_objects ${ARGN})
endfunction()

# stridemesh_add_shared_library(<target> <objects>...) links a libstridemesh.so.
function(stridemesh_add_shared_library target)
  add_library(${target} SHARED)
  target_link_libraries(${target} PRIVATE ${ARGN} PUBLIC Boost::headers)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${STRIDEMESH_INCLUDE_DIR}>)
  set(symbols ${PROJECT_SOURCE_DIR}/cmake/symbols.map)
  # Its own calls are direct. It is never unloaded, as its threads and memory outlive a plug-in.
  target_link_options(${target} PRIVATE LINKER:-Bsymbolic-functions LINKER:-z,nodelete
                                        LINKER:--version-script=${symbols})
  set_target_properties(
    ${target}
    PROPERTIES OUTPUT_NAME stridemesh
               SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
               LINKER_LANGUAGE CXX
               LINK_DEPENDS ${symbols}
               INSTALL_RPATH_USE_LINK_PATH ON) # MPI, say, may lie outside the system's folders.
  if(STRIDEMESH_HAS_NCCL) # It is not linked, but loaded by its name.
    cmake_path(GET NCCL_LIBRARY PARENT_PATH nccl_folder)
    set_property(TARGET ${target} APPEND PROPERTY BUILD_RPATH ${nccl_folder})
    set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH ${nccl_folder})
  endif()
endfunction()

# For code whose speed does not matter: -O1 compiles much sooner than -O3.
function(stridemesh_favour_build_time target)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release,RelWithDebInfo>:-O1>)
  stridemesh_allow_small_vector_moves(${target})
endfunction()

# g++ 12 can take a move of Boost's small_vector for a read past its end.
function(stridemesh_allow_small_vector_moves target)
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-stringop-overread>)
endfunction()
