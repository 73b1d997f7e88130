stridemesh_add_layer(kernels builtins.cpp dim_rule.cpp loop_plan.cpp reduce_op.cpp registry.cpp)
target_sources(stridemesh_kernels PRIVATE backend.cpp index_plan.cpp key_groups.cpp)
# Wherever the CPU can, as on Arm, g++ would fuse a product with a sum. A complex product would then
# round differently from CPU to CPU, and the last few elements of a row from the rest.
target_compile_options(stridemesh_kernels PRIVATE -ffp-contract=off)
# Every such CPU has NEON, so this turns Highway's dispatch off. Dispatch would compile its vectors
# for the crypto extension, and g++ then refuses to put them in a std::array.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  target_compile_definitions(stridemesh_kernels PRIVATE TOOLCHAIN_MISS_SYS_AUXV_H)
endif()

add_subdirectory(cpu)
add_subdirectory(cuda)
