target_sources(stridemesh_transform PRIVATE blocks.cpp file_mapping.cpp file_runs.cpp file_window.cpp
                                            files.cpp)
