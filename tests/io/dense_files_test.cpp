#include <algorithm>
#include <thread>

#include <stridemesh/dense/views.h>
#include <stridemesh/io/dense/npy.h>
#include <stridemesh/io/dense/safetensors.h>
#include <stridemesh/transform/copy.h>
#include <stridemesh/transform/creation.h>

#include "io/raw_files.h"
#include "support/test_devices.h"

namespace stridemesh::test {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::HasSubstr;

class DenseFiles : public OnEachDevice {
 protected:
  TempFolder folder;
};
STRIDEMESH_ON_EACH_DEVICE(DenseFiles);

class Saving : public ::testing::Test {
 protected:
  TempFolder folder;
  DenseTensor x = noise({4, 5}, DType::float32);
};

TEST_P(DenseFiles, NpyInEitherOrderAndEndianness) {
  const std::map<std::string, DType> dtypes{{"u1", DType::uint8},     {"f2", DType::float16},
                                            {"i4", DType::int32},     {"f8", DType::float64},
                                            {"c8", DType::complex64}, {"c16", DType::complex128}};
  for (const auto& [code, dtype] : dtypes) {
    for (const Dims& shape : {Dims{}, Dims{0, 3}, Dims{7}, Dims{2, 3, 4}}) {
      const DenseTensor x = noise(shape, dtype);
      for (const bool fortran : {false, true}) {
        std::string data = bytes_of(fortran && x.ndim() == 3 ? permute(x, {2, 1, 0}) : x);
        for (const std::string order : {"<", ">"}) {
          const DenseTensor y = load_npy(
              folder.put("x.npy", npy_bytes(order + code, fortran, shape, data)), device());
          EXPECT_EQ(y.device(), device());
          EXPECT_EQ(y.dtype(), dtype);
          EXPECT_EQ(y.shape(), shape);
          EXPECT_TRUE(y.is_contiguous());
          EXPECT_EQ(bytes_of(y), bytes_of(x)) << order << code << " " << fortran;
          const std::int64_t word = element_size(dtype) / (is_complex(dtype) ? 2 : 1);
          for (auto at = data.begin(); at != data.end(); at += word) std::reverse(at, at + word);
        }
      }
    }
  }
}

TEST_P(DenseFiles, OddBoolBytesLoadAsTrue) {
  const fs::path path = folder.put("x", npy_bytes("|b1", false, {4}, {"\0\1\2\xff", 4}));
  EXPECT_EQ(bytes_of(load_npy(path, device())), std::string("\0\1\1\1", 4));
}

TEST_P(DenseFiles, ViewsAreSavedByValue) {
  const DenseTensor base = to(noise({6, 5}, DType::int16), device());
  for (const DenseTensor& x : {transpose(base, 0, 1), flip(base, {0, 1}), diagonal(base),
                               expand(base[2], {3, 5}), base[{1, 1}], base[Slice(0, 0)]}) {
    save_npy(folder / "x.npy", x);
    const std::string bytes = read_file(folder / "x.npy");
    EXPECT_THAT(bytes,
                HasSubstr("'<i2', 'fortran_order': False, 'shape': " + to_string(x.shape())));
    EXPECT_THAT(bytes, EndsWith("\n" + bytes_of(x)));
    EXPECT_EQ((bytes.size() - x.nbytes()) % 64, 0);
  }
  EXPECT_THAT(names_in(folder.path()), ElementsAre("x.npy"));
}

TEST_P(DenseFiles, SafetensorsKeepsEveryDTypeAndTheMetadata) {
  DenseTensorMap tensors;
  for (const DType dtype : std::span(kAllDTypes).first(kAllDTypes.size() - 1)) {
    tensors["\"\n é" + to_string(dtype)] = to(noise({3, 1, 5}, dtype), device());
  }
  const Metadata metadata{{"step", "7"}, {"", "a \"b\"\n"}};
  save(folder / "x", tensors, {.metadata = metadata});
  const FileInfo info = inspect(folder / "x");
  EXPECT_EQ(info.metadata, metadata);
  for (const TensorInfo& t : info.tensors) EXPECT_EQ(t.offset % element_size(t.dtype), 0);
  const DenseTensorMap loaded = load(folder / "x", device());
  for (const auto& [name, x] : tensors) {
    EXPECT_EQ(loaded.at(name).dtype(), x.dtype());
    EXPECT_EQ(bytes_of(loaded.at(name)), bytes_of(x));
  }
}

TEST_P(DenseFiles, LoadsByNameAndIntoViews) {
  const fs::path path = folder / "x";
  save(path, {{"a", arange(3)}, {"b", view(arange(4), Dims{2, 2})}});
  EXPECT_EQ(load(path, device(), {.names = {{"b"}}}).size(), 1);
  EXPECT_THAT([&] { load(path, device(), {.names = {{"c"}}}); },
              fails_with<ValueError>("has no tensor 'c'"));

  const DenseTensor base = zeros({3, 3}, DType::float32, device());
  const DenseTensor column = flip(base[{Slice(), 2}], {0});
  EXPECT_THAT(
      [&] {
        load_into(path, {{"a", column}, {"b", base}});
      },
      fails_with<ValueError>("has shape (2, 2), but its target has shape (3, 3)"));
  EXPECT_THAT(
      [&] {
        load_into(path, {{"a", column.as_read_only()}});
      },
      fails_with<ValueError>("read-only"));
  EXPECT_EQ(to_vector<int>(base), std::vector<int>(9, 0));
  load_into(path, {{"a", column}, {"b", transpose(base[{Slice(0, 2), Slice(0, 2)}], 0, 1)}});
  EXPECT_THAT(to_vector<int>(base), ElementsAre(0, 2, 2, 1, 3, 1, 0, 0, 0));
}

TEST_P(DenseFiles, LoadIntoSaysWhatItSkipped) {
  const fs::path path = folder / "x";
  save(path, {{"z", arange(3)}, {"b", arange(3)}, {"a", zeros({1}, DType::int8)}});
  const DenseTensor b = zeros({3}, DType::int32, device());
  const DenseTensor c = zeros({3}, DType::int32, device());
  const DenseTensorMap targets{{"b", b}, {"c", c}};
  EXPECT_THAT([&] { load_into(path, targets); }, fails_with<ValueError>("has no tensor 'c'"));
  EXPECT_THAT(to_vector<int>(b), ElementsAre(0, 0, 0));

  const SkippedKeys skipped = load_into(path, targets, {.strict = false});
  EXPECT_THAT(skipped.missing_keys(), ElementsAre("c"));
  EXPECT_THAT(skipped.unexpected_keys(), ElementsAre("a", "z"));
  EXPECT_THAT(to_vector<int>(b), ElementsAre(0, 1, 2));
  EXPECT_THAT(to_vector<int>(c), ElementsAre(0, 0, 0));
}

TEST_P(DenseFiles, QuantizedWeightsAreNotWidenedWithoutTheirScales) {
  const fs::path path = folder / "x";
  const DenseTensor scale = full({1}, 0.25, DType::float32);
  const DenseTensor wide = zeros({2}, DType::bfloat16, device());
  for (const DType dtype : {DType::float8_e4m3fn, DType::float8_e5m2, DType::int8}) {
    const DenseTensor stored = full({2}, 96, dtype);
    for (const std::string name : {"up.weight_scale_inv", "up.weight_scale", "up.scale",
                                   "up.scale_weight", "up.qscale_weight", "up.weight._scale"}) {
      save(path, {{"up.weight", stored}, {name, scale}});
      fill_(wide, 0);
      const DenseTensorMap alone{{"up.weight", wide}};
      if (dtype != DType::int8 && name.starts_with("up.weight_scale")) {
        load_into(path, alone);
        EXPECT_THAT(to_vector<float>(wide), ElementsAre(24, 24));
      } else {
        EXPECT_THAT([&] { load_into(path, alone); }, fails_with<ValueError>("scale in '" + name));
        EXPECT_THROW(load_into(path, alone, {.strict = false}), ValueError);
        EXPECT_THAT(to_vector<float>(wide), ElementsAre(0, 0));
      }

      load_into(path, {{"up.weight", zeros({2}, dtype, device())}});
      load_into(path, {{"up.weight", wide}, {name, zeros({1}, DType::float32, device())}});
      EXPECT_THAT(to_vector<float>(wide), ElementsAre(96, 96));
    }
    // None of these scales the weight.
    save(path, {{"up.weight", stored},
                {"up.input_scale", scale},
                {"up2.weight_scale", scale},
                {"scale", scale}});
    load_into(path, {{"up.weight", fill_(wide, 0)}});
    EXPECT_THAT(to_vector<float>(wide), ElementsAre(96, 96));
  }
}

TEST_F(Saving, RefusesWhatTheFormatCannotHold) {
  const fs::path path = folder / "x.safetensors";
  EXPECT_THAT([&] { save_npy(path, noise({1}, DType::bfloat16)); },
              fails_with<TypeError>("has no bfloat16"));
  EXPECT_THAT(
      [&] {
        save(path, {{"z", noise({1}, DType::complex128)}});
      },
      fails_with<TypeError>("'z' is complex128"));
  EXPECT_THAT(
      [&] {
        save(path, {{"__metadata__", x}});
      },
      fails_with<ValueError>("cannot be named"));
  EXPECT_THAT([&] { save(path, {{"\xff", x}}); }, fails_with<ValueError>("not UTF-8"));
  EXPECT_THAT([&] { save_npy(path, DenseTensor()); }, fails_with<ValueError>("no storage"));
  EXPECT_THAT(
      [&] {
        save(path, {{"x", x}}, {.max_file_bytes = 9});
      },
      fails_with<ValueError>("needs a folder"));
  EXPECT_THAT(
      [&] {
        save(folder / "f", {{"x", x}}, {.max_file_bytes = 0});
      },
      fails_with<ValueError>("must be positive"));
  EXPECT_THAT([&] { save_npy(folder / "gone/x", x); },
              fails_with<IoError>("gone/x: cannot create"));
  EXPECT_THAT([&] { save_npy(folder.path(), x); }, fails_with<IoError>("it is a folder"));
  EXPECT_TRUE(names_in(folder.path()).empty());
}

TEST_F(Saving, AFolderIsSplitBySizeAndKeepsOtherFiles) {
  folder.put("config.json", "{}");
  const DenseTensorMap tensors{{"a", x}, {"b", x}, {"c", noise({500}, DType::int8)}, {"d", x}};
  const auto expect_files = [&](std::int64_t limit, std::set<std::string> names) {
    save(folder.path(), tensors, {.metadata = {{"k", "v"}}, .max_file_bytes = limit});
    names.insert("config.json");
    EXPECT_EQ(names_in(folder.path()), names);
    EXPECT_EQ(inspect(folder.path()).metadata, Metadata({{"format", "pt"}, {"k", "v"}}));
    const DenseTensorMap loaded = load(folder.path());
    for (const auto& [name, y] : tensors) EXPECT_EQ(bytes_of(loaded.at(name)), bytes_of(y));
  };
  const std::string index = "model.safetensors.index.json";
  for (int repeat = 0; repeat < 2; ++repeat) {
    expect_files(160, {"model-00001-of-00003.safetensors", "model-00002-of-00003.safetensors",
                       "model-00003-of-00003.safetensors", index});
  }
  expect_files(740, {"model.safetensors"});
  expect_files(739,
               {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", index});
}

TEST_F(Saving, AFolderLosesStrayFilesAndNothingElse) {
  const DenseTensorMap tensors{{"a", x}, {"b", x}};
  const SaveOptions options{.max_file_bytes = 1};
  save(folder.path(), tensors, options);
  folder.put("model-00001-of-00002.20250101.safetensors", "a user's backup");
  const std::set<std::string> before = names_in(folder.path());

  // A killed save's file goes before the next one needs room, even if that one fails too.
  folder.put("model-00001-of-00002.12345678901.safetensors", "stray");
  SaveOptions failing = options;
  failing.progress = [](std::int64_t, std::int64_t) { throw IoError("stop"); };
  EXPECT_THROW(save(folder.path(), tensors, failing), IoError);
  EXPECT_EQ(names_in(folder.path()), before);

  save(folder.path(), tensors, options);
  EXPECT_THROW(save(folder.path() / "model.safetensors.index.json", tensors), IoError);
  EXPECT_EQ(names_in(folder.path()), before);
  EXPECT_EQ(bytes_of(load(folder.path()).at("b")), bytes_of(x));
}

TEST_F(Saving, KeepsLinksAndPermissions) {
  const fs::path file = folder.put(std::string(255, 'n'), "old");
  const fs::perms mode = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(file, mode);
  fs::create_symlink(file.filename(), folder / "link");
  save_npy(folder / "link", x);
  EXPECT_TRUE(fs::is_symlink(folder / "link"));
  EXPECT_EQ(fs::status(file).permissions(), mode);
  EXPECT_EQ(bytes_of(load_npy(file)), bytes_of(x));
}

TEST_F(Saving, ToOnePathAtOnceLeavesOneCompleteFile) {
  std::vector<std::jthread> savers;
  savers.reserve(4);
  for (int i = 0; i < 4; ++i) {
    savers.emplace_back([&] { EXPECT_NO_THROW(save_npy(folder / "x", x)); });
  }
  savers.clear();
  EXPECT_EQ(bytes_of(load_npy(folder / "x")), bytes_of(x));
  EXPECT_THAT(names_in(folder.path()), ElementsAre("x"));
}

TEST_F(Saving, ProgressRisesToTheTotalAndCanCancel) {
  const DenseTensor large = zeros({20, 1 << 20}, DType::uint8);
  std::vector<std::int64_t> steps;
  const Progress record = [&](std::int64_t done, std::int64_t total) {
    EXPECT_EQ(total, large.nbytes());
    steps.push_back(done >> 20);
  };
  save_npy(folder / "x", large, record);
  load_npy(folder / "x", {}, record);
  EXPECT_THAT(steps, ElementsAre(8, 16, 20, 8, 16, 20));

  const Progress cancel = [](std::int64_t, std::int64_t) { throw Error("cancelled"); };
  EXPECT_THROW(save(folder / "new/", {{"x", x}}, {.progress = cancel}), Error);
  EXPECT_THAT(names_in(folder.path()), ElementsAre("x"));
}

}  // namespace
}  // namespace stridemesh::test
