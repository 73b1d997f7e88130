// Stands in for an OpenBLAS of another version: it has the same internal names for other things.

#include <cstdlib>

extern "C" {
void* gotoblas = nullptr;
void* blas_memory_alloc(int /*position*/) { std::abort(); }
int sgemm_nn() { return 0; }
int zgemm_nn() { return 0; }
}
