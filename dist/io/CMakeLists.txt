target_sources(stridemesh_dist PRIVATE file_job.cpp load.cpp save.cpp)
