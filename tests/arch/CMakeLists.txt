target_sources(local_tests PRIVATE targets_test.cpp)

# The part of local_tests that runs the CPU's kernels and needs no layer above transform. arm.sh
# runs it under an emulator.
get_target_property(sources local_tests SOURCES)
list(FILTER sources EXCLUDE REGEX "/tests/(kernels/cuda/.*|(dense/views|transform/aliasing)_test.cpp)$")
add_executable(kernel_tests EXCLUDE_FROM_ALL ${sources} ../kernels/cuda/layers_test.cpp)
target_link_libraries(
  kernel_tests PRIVATE stridemesh_dense stridemesh_kernels stridemesh_transform kernel_simulator
                       test_support GTest::gtest_main OpenMP::OpenMP_CXX)
if(TARGET DLPack::DLPack)
  target_link_libraries(kernel_tests PRIVATE DLPack::DLPack)
endif()
set_target_properties(kernel_tests PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
stridemesh_enable_warnings(kernel_tests)

# In this build type the kernels are optimised as in a release, since only then does the compiler
# vectorise and fuse. The tests' loops get just enough to run under an emulator.
target_compile_options(stridemesh_kernels PRIVATE $<$<CONFIG:Emulated>:-O3>)
foreach(target stridemesh_dense kernel_simulator kernel_tests)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Emulated>:-Og>)
endforeach()
