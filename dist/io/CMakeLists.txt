target_sources(stridemesh_dist PRIVATE copies.cpp file_job.cpp load.cpp save.cpp)
