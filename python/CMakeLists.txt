# A wheel for Python 3.12 or later asks for the stable ABI. Any other build is for one version.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
set(Python_EXECUTABLE ${Python_EXECUTABLE} PARENT_SCOPE)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind 3.1 REQUIRED CONFIG)
find_package(DLPack REQUIRED)

nanobind_add_module(
  stridemesh_python STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN stridemesh
  agreement.cpp
  arguments.cpp
  arrays.cpp
  autograd.cpp
  checkpoints.cpp
  context.cpp
  copies.cpp
  creation.cpp
  define.cpp
  dlpack.cpp
  docstrings.cpp
  errors.cpp
  files.cpp
  gil.cpp
  grads.cpp
  indexing.cpp
  launch.cpp
  layers.cpp
  layouts.cpp
  link_communicator.cpp
  module.cpp
  moves.cpp
  op_call.cpp
  op_scope.cpp
  operands.cpp
  ops.cpp
  pickling.cpp
  pictures.cpp
  quantize.cpp
  results.cpp
  sparse.cpp
  tensors.cpp
  torch_autograd.cpp
  torch_cuda.cpp
  torch_support.cpp
  torch_survey.cpp
  transfer_sides.cpp
  transfers.cpp
  transform.cpp
  user_ops.cpp
  views.cpp
  watched_memory.cpp
  weight_sync.cpp)
target_link_libraries(stridemesh_python PRIVATE stridemesh DLPack::DLPack)
stridemesh_enable_warnings(stridemesh_python)
# Much of a small op's time is spent here, and -O2 compiles sooner than -O3.
target_compile_options(stridemesh_python PRIVATE $<$<CONFIG:Release>:-O2>)

# With this folder on PYTHONPATH, the package can be imported from the build tree.
set(package ${CMAKE_CURRENT_BINARY_DIR}/stridemesh)
set_target_properties(stridemesh_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package}
                                                   INSTALL_RPATH $ORIGIN/lib INSTALL_RPATH_USE_LINK_PATH ON)
file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/stridemesh stridemesh/*)
list(REMOVE_ITEM entries __pycache__)
file(MAKE_DIRECTORY ${package})
foreach(entry IN LISTS entries)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/stridemesh/${entry} ${package}/${entry} SYMBOLIC)
endforeach()

# stubgen takes a name that ends in an underscore for private.
nanobind_add_stub(
  stridemesh_stub MODULE stridemesh._core OUTPUT ${package}/_core.pyi PATTERN_FILE
  ${CMAKE_CURRENT_SOURCE_DIR}/stubs.txt PYTHON_PATH ${CMAKE_CURRENT_BINARY_DIR}
  INCLUDE_PRIVATE DEPENDS stridemesh_python)

# What the wheel holds beside the Python sources. A plain `cmake --install` leaves it out.
set(in_wheel COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS stridemesh_python LIBRARY DESTINATION stridemesh ${in_wheel})
install(TARGETS stridemesh LIBRARY DESTINATION stridemesh/lib NAMELINK_SKIP ${in_wheel})
get_property(mpi_modules TARGET stridemesh PROPERTY MPI_MODULES)
foreach(module IN LISTS mpi_modules)
  install(TARGETS ${module} LIBRARY DESTINATION stridemesh/lib ${in_wheel})
endforeach()
if(SKBUILD AND STRIDEMESH_HAS_CUDA)
  # A process holds one NCCL, and PyTorch cannot start on an older one than its own. So the libraries
  # that pip has installed come first.
  get_property(folders TARGET stridemesh PROPERTY INSTALL_RPATH)
  set(of_pip nccl cu${CUDAToolkit_VERSION_MAJOR} cublas)
  list(TRANSFORM of_pip REPLACE ".+" "$ORIGIN/../../nvidia/\\0/lib")
  set_property(TARGET stridemesh PROPERTY INSTALL_RPATH ${of_pip} ${folders})
endif()
if(STRIDEMESH_MANYLINUX) # launch/wheel.sh sets it.
  target_sources(stridemesh PRIVATE ${PROJECT_SOURCE_DIR}/cmake/old_symbols.cpp)
  target_link_options(stridemesh PRIVATE LINKER:--wrap=hypot,--wrap=hypotf
                      LINKER:--wrap=_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE)
endif()
install(FILES ${package}/_core.pyi DESTINATION stridemesh ${in_wheel})
if(TARGET stridemesh_command)
  set_property(TARGET stridemesh_command APPEND PROPERTY INSTALL_RPATH $ORIGIN/../lib)
  install(TARGETS stridemesh_command RUNTIME DESTINATION stridemesh/bin ${in_wheel})
endif()
