#include <sys/stat.h>

#include <stridemesh/dense/text.h>
#include <stridemesh/io/dense/npy.h>
#include <stridemesh/io/dense/safetensors.h>

#include "io/raw_files.h"

namespace stridemesh::test {
namespace {

namespace fs = std::filesystem;
using detail::concat;
using namespace std::string_literals;

/// The bytes of a file, and a part of the error that it must get.
using Refusals = std::vector<std::pair<std::string, std::string>>;

class Headers : public ::testing::Test {
 protected:
  void expect_refused(const std::string& name, const Refusals& cases) const {
    for (const auto& [bytes, cause] : cases) {
      const fs::path path = folder.put(name, bytes);
      EXPECT_THAT([&] { inspect(path); }, fails_with<IoError>(cause));
      EXPECT_THAT([&] { inspect(path); }, fails_with<IoError>(folder.path()));
    }
  }

  void expect_every_prefix_refused(const std::string& name, const std::string& bytes) const {
    EXPECT_EQ(inspect(folder.put(name, bytes)).tensors.size(), 1);
    for (std::size_t size = 0; size < bytes.size(); ++size) {
      expect_refused(name, {{bytes.substr(0, size), "cut off"}});
    }
  }

  TempFolder folder;
};

std::string npy_with(std::string_view descr, std::string_view shape) {
  return npy_bytes(concat("{'descr': ", descr, ", 'fortran_order': False, 'shape': ", shape, "}"),
                   "12345678");
}

std::string entry(std::string_view name, std::string_view dtype, std::string_view shape,
                  std::string_view offsets) {
  return concat("\"", name, R"(":{"dtype":")", dtype, R"(","shape":)", shape, R"(,"data_offsets":)",
                offsets, "}");
}

std::string safetensors_with(const std::vector<std::string>& entries,
                             std::string_view data = "1234") {
  return safetensors_bytes(concat("{", detail::join(entries), "}"), data);
}

TEST_F(Headers, NpyLiteralsOfEveryStyleAndVersion) {
  for (const char* header : {
           "{'descr': '<i2', 'fortran_order': False, 'shape': (2, 1), }      \n",
           R"({"shape":(2,1,),"fortran_order":False,"descr":"h"})",
           "{'descr': 'int16', 'fortran_order': False, 'shape': (2L, 1L)}",
           " { 'fortran_order' : False ,\n'descr' : '=i2' , 'shape' : ( 2 , 1 ) }",
       }) {
    for (const int version : {1, 2, 3}) {
      const DenseTensor x = load_npy(folder.put("a", npy_bytes(header, "abcdIGNORED", version)));
      EXPECT_EQ(x.dtype(), DType::int16) << header;
      EXPECT_EQ(x.shape(), Dims({2, 1}));
      EXPECT_EQ(bytes_of(x), "abcd");
    }
  }
}

TEST_F(Headers, BadNpyIsRefused) {
  expect_refused("a.npy",
                 {
                     {"plain text, and no array", "not an .npy file"},
                     {"PK\3\4 and so on", ".npz"},
                     {npy_bytes("{}", "", 4), "version 4.0"},
                     {"\x93NUMPY\2\0\xff\xff\xff\xff{}"s, "the limit is 65535"},
                     {npy_with("[('a', '<f4')]", "(1,)"), "record"},
                     {npy_with("'|O'", "(1,)"), "pickled"},
                     {npy_with("'<f16'", "()"), "'<f16' is not supported"},
                     {npy_with("'<U2'", "()"), "'<U2' is not supported"},
                     {npy_with("'<V2'", "()"), "bfloat16"},
                     {npy_with("''", "()"), "'' is not supported"},
                     {npy_with("'\x1b[2J'", "()"), "'\\x1b[2J'"},
                     {npy_with("'<f4'", "(-1,)"), "negative size -1"},
                     {npy_with("'<f4'", "(99999999999999999999,)"), "overflows"},
                     {npy_with("'<f4'", "(4294967296, 4294967296)"), "overflows"},
                     {npy_with("'<f4'", "(0, 4294967296, 4294967296)"), "overflows"},
                     {npy_with("'<f4'", "(1000000000000,)"), "needs 4000000000000 bytes"},
                     {npy_with("'<f4'", "(1,1,1,1,1,1,1,1,1,1,1,1,1)"), "over 12 dims"},
                     {npy_with("'<f4'", "((((1))))"), "expected a size"},
                     {npy_with("'<f4'", "(1 2)"), "expected ')'"},
                     {npy_with("'<f4'", "(), 'shape': ()"), "'shape' twice"},
                     {npy_with("'<f4'", "(), 'extra': 1"), "unknown key 'extra'"},
                     {npy_with("'<f4'", "()} {"), "expected the end"},
                     {npy_bytes("{'descr': '<f4', 'shape': ()}", "1234"), "lacks 'fortran_order'"},
                     {npy_bytes("{'fortran_order': 1}", ""), "True or False"},
                     {npy_bytes("{'descr", ""), "a closed string"},
                 });
  expect_every_prefix_refused("a.npy", npy_with("'<f4'", "(2,)"));
}

TEST_F(Headers, SafetensorsInAnyOrderWithUnknownFields) {
  const std::string long_name(200'000, 'n');  // Crosses the pieces in which JSON is read.
  const fs::path path = folder.put(
      "a", safetensors_with({entry("l\\u00e4te", "I16", "[2]", "[1,5]"), R"("__metadata__":null)",
                             entry(long_name, "F32", "[0,3]", "[1,1]"),
                             R"("b":{"x":{"shape":[1.5]},"data_offsets":[0,1],"shape":[],)"
                             R"("dtype":"U8"})"},
                            "abcde"));
  const DenseTensorMap tensors = load(path);
  EXPECT_EQ(bytes_of(tensors.at("läte")), "bcde");
  EXPECT_EQ(bytes_of(tensors.at("b")), "a");
  EXPECT_EQ(tensors.at(long_name).shape(), Dims({0, 3}));
  EXPECT_TRUE(load(folder.put("none", safetensors_bytes("{}", ""))).empty());
}

TEST_F(Headers, BadSafetensorsIsRefused) {
  const std::string good = entry("a", "F32", "[1]", "[0,4]");
  const auto with_shape = [](const char* shape) {
    return safetensors_with({entry("a", "F32", shape, "[0,4]")});
  };
  expect_refused(
      "a.safetensors",
      {
          {"\xff\xff\xff\xff\xff\xff\xff\xff{}", "the limit is 100000000"},
          {"version https://git-lfs.github.com/spec/v1", "Git LFS"},
          {"PK\3\4 a PyTorch pickle", "zip archive"},
          {safetensors_bytes("", ""), "not valid JSON"},
          {safetensors_bytes("{\"a\"", ""), "not valid JSON"},
          {safetensors_bytes("{} {}", ""), "not valid JSON"},
          {safetensors_bytes("{\"\xff\":1}", ""), "not valid JSON"},
          {safetensors_bytes("[]", ""), "not a JSON object"},
          {safetensors_bytes(R"({"a":{"x":)" + std::string(100'000, '['), ""), "nested too deeply"},
          {safetensors_with({R"("a\u001b\n":1)"}), "'a\\x1b\\x0a' is not described by an object"},
          {safetensors_with({R"("a":{"dtype":"U8","shape":[4]})"}), "lacks 'data_offsets'"},
          {safetensors_with({R"("a":{"shape":[],"shape":[]})"}), "'shape' twice"},
          {safetensors_with({R"("a":{"dtype":["U8"]})"}), "needs a string"},
          {safetensors_with({R"("__metadata__":{"k":1})"}), "strings to strings"},
          {safetensors_with({good, good}), "'a' appears twice"},
          {safetensors_with({entry("a", "F6_E2M3", "[8]", "[6,0]")}), "run backwards"},
          {safetensors_with({entry("a", "F6_E2M3", "[8]", "[0,99]")}), "cut off"},
          {with_shape("1"), "needs a list"},
          {with_shape("[2]"), "needs 8 bytes"},
          {with_shape("[-1]"), "negative"},
          {with_shape("[1.0]"), "not an integer"},
          {with_shape("[[1]]"), "not an integer"},
          {with_shape("[18446744073709551615]"), "overflows"},
          {with_shape("[4611686018427387905]"), "overflows"},
          {with_shape("[1,1,1,1,1,1,1,1,1,1,1,1,1]"), "over 12 dims"},
          {safetensors_with({entry("a", "F32", "[1]", "[4,0]")}), "data_offsets are [4, 0]"},
          {safetensors_with({entry("a", "F32", "[1]", "[0]")}), "two data_offsets"},
          {safetensors_with({entry("a", "F32", "[1]", "[0,4,4]")}), "two data_offsets"},
          {safetensors_with({entry("a", "U8", "[3]", "[1,4]")}), "leaves a gap"},
          {safetensors_with({good, entry("b", "U8", "[1]", "[3,4]")}), "'b' overlaps"},
          {safetensors_with({good}, "123456"), "2 bytes at the end"},
          {safetensors_with({entry("a", "U8", "[1000000000000]", "[0,1000000000000]")}), "cut off"},
      });
  expect_every_prefix_refused("a.safetensors", safetensors_with({good}));
  EXPECT_THAT([&] { load(folder.put("b", npy_with("'u1'", "()"))); },
              fails_with<IoError>("use load_npy()"));
}

TEST_F(Headers, BadIndexIsRefused) {
  const fs::path shard = folder.put("s", safetensors_with({entry("a", "F32", "[1]", "[0,4]")}));
  const auto index = [](const std::string& map) { return R"({"weight_map":{)" + map + "}}"; };
  const std::string round_trip = concat("../", folder.path().filename().native(), "/s");
  expect_refused("model.safetensors.index.json",
                 {
                     {"", "not valid JSON"},
                     {"{}", "lacks 'weight_map'"},
                     {R"({"weight_map":[]})", "must map"},
                     {index(R"("a":1)"), "must map"},
                     {index(R"("a":"")"), "not a file name"},
                     {index(R"("a":"s\u0000x")"), "not a file name"},
                     {index(R"("a":".")"), "it is a folder"},
                     {index(concat(R"("a":")", round_trip, "\"")), "outside the folder"},
                     {index(concat(R"("a":")", shard.native(), "\"")), "outside the folder"},
                     {index(R"("a":"s","a":"s")"), "listed before"},
                     {index(R"("a":"s","b":"s")"), "lacks tensor 'b'"},
                     {index(R"("a":"s","b":"gone")"), "gone: cannot open the file: No such file"},
                 });
  fs::resize_file(folder / "model.safetensors.index.json", 100'000'001);
  EXPECT_THAT([&] { load(folder.path()); }, fails_with<IoError>("the limit is 100000000"));
}

TEST_F(Headers, IndexChoosesTheTensorsAndMayLeadThroughLinks) {
  folder.put("blob", safetensors_with({entry("a", "U8", "[3]", "[0,3]"),
                                       entry("unlisted", "U8", "[1]", "[3,4]")}));
  fs::create_directory(folder / "model");
  fs::create_symlink("../blob", folder / "model/s");
  folder.put("model/model.safetensors.index.json", R"({"weight_map":{"a":"s"}})");
  const DenseTensorMap tensors = load(folder / "model");
  EXPECT_EQ(tensors.size(), 1);
  EXPECT_EQ(bytes_of(tensors.at("a")), "123");
}

TEST_F(Headers, OnlyRegularFilesAreOpened) {
  ASSERT_EQ(mkfifo((folder / "pipe").c_str(), 0600), 0);
  EXPECT_THAT([&] { load_npy(folder / "pipe"); }, fails_with<IoError>("not a regular file"));
  EXPECT_THAT([&] { save_npy(folder / "pipe", noise({1}, DType::int8)); },
              fails_with<IoError>("not a regular file"));
  EXPECT_THAT([&] { load_npy(folder / "gone"); }, fails_with<IoError>("gone: cannot open"));
  EXPECT_THAT([&] { load_npy(folder.path()); }, fails_with<IoError>("it is a folder"));
  EXPECT_THAT([&] { load(folder.path()); }, fails_with<IoError>("has neither"));
  EXPECT_THAT([&] { load(folder / "pipe\0x"s); }, fails_with<ValueError>("is not a path"));
}

TEST(Printable, EscapesWhatATerminalWouldObey) {
  EXPECT_EQ(detail::printable("poids.é 重み 🙂"), "poids.é 重み 🙂");
  EXPECT_EQ(detail::printable("a\0\r\x7f\\"s), R"(a\x00\x0d\x7f\\)");
  EXPECT_EQ(detail::printable("\xc2\x9b\xe2\x80\xa8"), "\\u009b\\u2028");
  EXPECT_EQ(detail::printable("\x9b\xc0\x80\xed\xa0\x80\xe2"), R"(\x9b\xc0\x80\xed\xa0\x80\xe2)");
}

}  // namespace
}  // namespace stridemesh::test
