target_sources(
  stridemesh_subcommands
  PRIVATE case.cpp
          expected.cpp
          index_steps.cpp
          move_steps.cpp
          operands.cpp
          run_cases.cpp
          view_steps.cpp)
