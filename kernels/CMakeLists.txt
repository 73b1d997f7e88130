stridemesh_add_layer(kernels builtins.cpp dim_rule.cpp loop_plan.cpp reduce_op.cpp registry.cpp)
target_sources(stridemesh_kernels PRIVATE backend.cpp index_plan.cpp key_groups.cpp)

add_subdirectory(cpu)
add_subdirectory(cuda)
