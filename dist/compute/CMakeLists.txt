target_sources(stridemesh_dist PRIVATE arithmetic.cpp call_kernel.cpp operands.cpp reductions.cpp
                                       rule_engine.cpp)
