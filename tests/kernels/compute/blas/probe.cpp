// Takes its arguments as steps, and prints a line for each:
//   load=FILE   loads an OpenBLAS as a program that links it would
//   threads=N   sets that copy's thread count
//   threads     prints it, while a product of ours could be running
//   multiply    checks a product of each dtype against a plain loop
//   core        prints whose kernels our copy runs, and what the environment says

#include <complex>
#include <cstdlib>
#include <iostream>
#include <random>
#include <span>
#include <string>
#include <vector>

#include <dlfcn.h>

#include <stridemesh/kernels/cpu/compute/blas.h>

namespace stridemesh::detail::cpu {
namespace {

/// The elements are small integers, so the sums are exact.
template <class T>
bool multiplies_right(DType dtype, std::int64_t m, std::int64_t n, std::int64_t k) {
  std::mt19937 random(1);
  std::vector<T> a(m * k);
  std::vector<T> b(k * n);
  for (T& x : a) x = static_cast<float>(random() % 7) - 3;
  for (T& x : b) x = static_cast<float>(random() % 7) - 3;
  std::vector<T> wanted(m * n);
  for (std::int64_t i = 0; i < m * n; ++i) {
    for (std::int64_t l = 0; l < k; ++l) wanted[i] += a[i / n * k + l] * b[l * n + i % n];
  }
  std::vector<T> got(m * n, T(99));
  const auto matrix = [](std::vector<T>& x, std::int64_t columns) {
    return Matrix{reinterpret_cast<std::byte*>(x.data()), {false, columns}};
  };
  SerialBlas().multiply(dtype, {matrix(got, n), matrix(a, k), matrix(b, n), m, n, k, false});
  return got == wanted;
}

/// Small products have kernels of their own.
bool multiplies_all_right() {
  bool right = true;
  for (const std::int64_t side : {9, 110}) {
    right = right && multiplies_right<float>(DType::float32, side, side + 1, side + 2) &&
            multiplies_right<double>(DType::float64, side, side + 1, side + 2) &&
            multiplies_right<std::complex<float>>(DType::complex64, side, side + 1, side + 2) &&
            multiplies_right<std::complex<double>>(DType::complex128, side, side + 1, side + 2);
  }
  return right;
}

std::string take_step(const std::string& step) {
  static void* theirs = nullptr;
  const std::string value = step.substr(step.find('=') + 1);
  if (step.starts_with("load=")) {
    theirs = dlopen(value.c_str(), RTLD_LAZY | RTLD_GLOBAL);
    return theirs != nullptr ? "loaded" : dlerror();
  }
  if (step.starts_with("threads=")) {
    reinterpret_cast<void (*)(int)>(dlsym(theirs, "openblas_set_num_threads"))(std::stoi(value));
    return std::to_string(reinterpret_cast<int (*)()>(dlsym(theirs, "openblas_get_num_threads"))());
  }
  if (step == "multiply") return multiplies_all_right() ? "right" : "wrong";
  const SerialBlas blas;
  if (step == "threads") {
    return std::to_string(reinterpret_cast<int (*)()>(dlsym(theirs, "openblas_get_num_threads"))());
  }
  const char* const setting = std::getenv("OPENBLAS_CORETYPE");
  return std::string(blas.core_name()) + " " + (setting != nullptr ? setting : "unset");
}

}  // namespace
}  // namespace stridemesh::detail::cpu

int main(int argc, char** argv) {
  for (const char* step : std::span(argv + 1, argc - 1)) {
    std::cout << stridemesh::detail::cpu::take_step(step) << '\n';
  }
}
