target_sources(
  stridemesh_dense
  PRIVATE checkpoint.cpp
          draft_folder.cpp
          file.cpp
          folder_index.cpp
          json.cpp
          npy_header.cpp
          pending_save.cpp
          safetensors_header.cpp
          save_plan.cpp
          text.cpp)
