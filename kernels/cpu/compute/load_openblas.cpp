// OpenBLAS exports its internals, even in builds that rename its interface, as NumPy's does. So a
// second copy binds to the first, and computes garbage with the tables of another version.
//
// Where the program has a copy, this loads the library from a file in memory that is marked to bind
// to itself. The alternatives fall short. The program's copy has the program's thread count and
// kernels. RTLD_DEEPBIND bypasses a replaced malloc, and the sanitizers refuse it. dlmopen() brings
// a second libc, whose thread-specific keys collide with the first's.

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <span>
#include <string>
#include <vector>

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/load_library.h>
#include <stridemesh/kernels/cpu/compute/load_openblas.h>

namespace stridemesh::detail::cpu {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSystemOpenblas = "libopenblas.so.0";
/// The wheel's. Under this name, no other module can take it for the system's.
constexpr const char* kBundledOpenblas = "libstridemesh_openblas.so";

template <class... Parts>
[[noreturn]] void cannot_load(const Parts&... cause) {
  fail<DeviceError>("matmul",
                    "cannot load OpenBLAS (Debian's package is libopenblas0): ", cause...);
}

/// OpenBLAS goes by the CPU's model number, and runs SSE3 kernels on models newer than itself.
const char* core_setting() {
#ifdef __x86_64__
  const char* const chosen = std::getenv("OPENBLAS_CORETYPE");
  if (chosen != nullptr && *chosen != '\0') return nullptr;
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq")) {
    return "OPENBLAS_CORETYPE=SkylakeX";
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return "OPENBLAS_CORETYPE=Haswell";
  }
#endif
  return nullptr;
}

void* open_with_settings(const fs::path& file, std::initializer_list<const char*> settings) {
  void* const handle = load_library(file.c_str(), settings);
  if (handle == nullptr) cannot_load(dlerror());
  return handle;
}

/// The file of the library, if it is loaded.
fs::path loaded_file(const fs::path& name) {
  void* const handle = dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return {};
  const link_map* map = nullptr;
  dlinfo(handle, RTLD_DI_LINKMAP, &map);
  fs::path file = map->l_name;
  dlclose(handle);
  return file;
}

/// Looks in the folders that the loader searches, without loading anything.
fs::path find_system_openblas() {
  void* const program = dlopen(nullptr, RTLD_LAZY);
  Dl_serinfo sizes{};
  dlinfo(program, RTLD_DI_SERINFOSIZE, &sizes);
  std::vector<Dl_serinfo> space(sizes.dls_size / sizeof sizes + 1, sizes);
  dlinfo(program, RTLD_DI_SERINFO, space.data());
  for (const Dl_serpath& folder : std::span(&space[0].dls_serpath[0], sizes.dls_cnt)) {
    fs::path file = fs::path(folder.dls_name) / kSystemOpenblas;
    if (access(file.c_str(), R_OK) == 0) return file;
  }
  cannot_load("there is no ", kSystemOpenblas, " in the system's folders or LD_LIBRARY_PATH");
}

/// The bytes of a shared library.
class LibraryImage {
 public:
  explicit LibraryImage(const fs::path& file) : file_(file) {
    std::ifstream in(file, std::ios::binary | std::ios::ate);
    bytes_.resize(in ? static_cast<std::size_t>(in.tellg()) : 0);
    in.seekg(0).read(bytes_.data(), std::ssize(bytes_));
    if (!in || !bytes_.starts_with(ELFMAG)) cannot_load(file.string(), " is no readable library");
    const auto& header = items<ElfW(Ehdr)>(0, 1)[0];
    segments_ = items<ElfW(Phdr)>(header.e_phoff, header.e_phnum);
    for (const auto& segment : segments_) {
      if (segment.p_type != PT_DYNAMIC) continue;
      entries_ = items<ElfW(Dyn)>(segment.p_offset, segment.p_filesz / sizeof(ElfW(Dyn)));
    }
  }

  /// Loads the libraries that it needs and that lie beside it, as conda's do. From a file in
  /// memory, the loader would not find them.
  void load_neighbours() {
    const auto names = entry(DT_STRTAB).d_un.d_ptr;
    for (const auto& needed : entries_) {
      if (needed.d_tag != DT_NEEDED) continue;
      const char* const name = items<char>(offset_of(names + needed.d_un.d_val), 1).data();
      if (loaded_file(name).empty()) dlopen((file_.parent_path() / name).c_str(), RTLD_LAZY);
    }
  }

  /// It then prefers its own symbols, and has no name by which a later module could come to share
  /// it.
  void make_private() { entry(DT_SONAME).d_tag = DT_SYMBOLIC; }

  /// The file stays open, or its path could come to mean another library.
  fs::path write_to_memory() const {
    const int descriptor = memfd_create(kSystemOpenblas, MFD_CLOEXEC);
    if (descriptor < 0) cannot_load("memfd_create: ", std::strerror(errno));
    fs::path path = "/proc/self/fd/" + std::to_string(descriptor);
    if (!std::ofstream(path, std::ios::binary).write(bytes_.data(), std::ssize(bytes_)).flush()) {
      const int error = errno;
      close(descriptor);
      cannot_load("cannot write a copy to ", path.string(), ": ", std::strerror(error));
    }
    return path;
  }

 private:
  template <class T>
  std::span<T> items(std::size_t offset, std::size_t count) {
    if (offset > bytes_.size() || count > (bytes_.size() - offset) / sizeof(T)) {
      cannot_load(file_.string(), " is cut short");
    }
    return {reinterpret_cast<T*>(bytes_.data() + offset), count};
  }

  ElfW(Dyn) & entry(int tag) {
    for (auto& found : entries_) {
      if (found.d_tag == tag) return found;
    }
    cannot_load(file_.string(), " has no dynamic entry of tag ", tag);
  }

  std::size_t offset_of(std::size_t address) const {
    for (const auto& segment : segments_) {
      const std::size_t within = address - segment.p_vaddr;
      if (segment.p_type == PT_LOAD && within < segment.p_filesz) return segment.p_offset + within;
    }
    return bytes_.size();
  }

  fs::path file_;
  std::string bytes_;
  std::span<ElfW(Phdr)> segments_;
  std::span<ElfW(Dyn)> entries_;
};

fs::path private_copy_of(const fs::path& file) {
  LibraryImage image(file);
  image.load_neighbours();
  image.make_private();
  return image.write_to_memory();
}

}  // namespace

void* load_openblas(fs::path file) {
  const fs::path bundled = own_library_folder() / kBundledOpenblas;
  if (access(bundled.c_str(), R_OK) == 0) file = bundled;
  if (access(file.c_str(), R_OK) != 0) file = kSystemOpenblas;
  const fs::path loaded = loaded_file(file);
  const bool sees_another = dlsym(RTLD_DEFAULT, "gotoblas") != nullptr ||
                            dlsym(RTLD_DEFAULT, "blas_memory_alloc") != nullptr;
  if (loaded.empty() && !sees_another) return open_with_settings(file, {core_setting()});
  if (!file.has_parent_path()) file = loaded.empty() ? find_system_openblas() : loaded;
  return open_with_settings(private_copy_of(file), {core_setting(), "OPENBLAS_NUM_THREADS=1"});
}

}  // namespace stridemesh::detail::cpu
