if(NOT CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  message(FATAL_ERROR "STRIDEMESH_BUILD_FUZZERS needs clang: set CMAKE_CXX_COMPILER=clang++")
endif()

set(checks -fsanitize=address,undefined -fno-sanitize-recover=all)
target_compile_options(stridemesh_io PUBLIC -fsanitize=fuzzer-no-link ${checks})
target_link_options(stridemesh_io PUBLIC ${checks})

foreach(parser npy safetensors index)
  add_executable(fuzz_${parser} headers.cpp)
  target_compile_definitions(fuzz_${parser} PRIVATE STRIDEMESH_FUZZ_PARSER=fuzz_${parser})
  target_link_libraries(fuzz_${parser} PRIVATE stridemesh_io)
  target_link_options(fuzz_${parser} PRIVATE -fsanitize=fuzzer)
endforeach()
