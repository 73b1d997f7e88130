target_sources(
  stridemesh_subcommands
  PRIVATE case.cpp
          creation_step.cpp
          element_steps.cpp
          expected.cpp
          file_step.cpp
          index_steps.cpp
          layer_steps.cpp
          move_steps.cpp
          operands.cpp
          reduce_steps.cpp
          run_cases.cpp
          view_rules.cpp
          view_steps.cpp)
