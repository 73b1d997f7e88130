set(sources
    checkpoint.cpp
    claim.cpp
    draft_folder.cpp
    file.cpp
    folder.cpp
    folder_commit.cpp
    folder_index.cpp
    json.cpp
    npy_header.cpp
    pending_save.cpp
    permissions.cpp
    safetensors_header.cpp
    save_plan.cpp
    scales.cpp
    text.cpp
    trace_file.cpp)
target_sources(stridemesh_dense PRIVATE ${sources})
# No tensor data passes through this code, so a quick build is worth more than -O3.
set_source_files_properties(${sources} TARGET_DIRECTORY stridemesh_dense
                            PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)
